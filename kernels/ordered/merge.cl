// A piece is two sorted runs. A work item finds where its CHUNK of their merger starts in each, and merges on.
{% include "ordered/entries.cl" %}
#define RUN (TILE / 2)
#define LEFT(i) ((i) < RUN ? GET(row, piece * TILE + (i)) : LAST)
#define RIGHT(i) ((i) < RUN ? GET(row, piece * TILE + RUN + (i)) : LAST)

KERNEL {
    BIND_POINTERS;
    const int item = get_global_id(0), chunks = (KEPT + CHUNK - 1) / CHUNK;
    const int row = item / chunks / PIECES, piece = item / chunks % PIECES, first = item % chunks * CHUNK;
    if (row >= ROWS) return;
    int left = max(0, first - RUN);
    for (int high = min(first, RUN); left < high;) {
        const int middle = (left + high) / 2;
        if (before(LEFT(middle), RIGHT(first - 1 - middle))) left = middle + 1;
        else high = middle;
    }
    for (int at = first; at < min(first + CHUNK, KEPT); at++) {
        const ENTRY a = LEFT(left), b = RIGHT(at - left);
        const int from_left = before(a, b);
        PUT(row, piece * KEPT + at, from_left ? a : b);
        left += from_left;
    }
}
