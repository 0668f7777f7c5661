// A work item takes a piece of TILE entries. The best so far stand in a heap with the worst of them on top.
{% include "ordered/entries.cl" %}

INLINE void sink(ENTRY *heap, int size, int at, ENTRY entry) {
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && before(heap[child], heap[child + 1]);
        if (!before(entry, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

KERNEL {
    BIND_POINTERS;
    const int row = get_global_id(0) / PIECES, piece = get_global_id(0) % PIECES;
    const int first = piece * TILE, end = min(first + TILE, COUNT);
    ENTRY heap[CAPACITY];
    for (int i = KEPT - 1; i >= 0; i--) sink(heap, KEPT, i, GET(row, first + i));
    for (int at = first + KEPT; at < end; at++) {
{% if not source and width > 1 %}
        // Soon most keys are too late for the heap, and whole vectors of them are passed over.
        if (at % {{ width }} == 0) {
            while (at + {{ width }} < end && !any(key{{ width }}(row, at) < KEY(heap[0]))) at += {{ width }};
        }
{% endif %}
        const ENTRY entry = GET(row, at);
        if (before(entry, heap[0])) sink(heap, KEPT, 0, entry);
    }
    for (int size = KEPT - 1; size >= 0; size--) {
        PUT(row, piece * KEPT + size, heap[0]);
        sink(heap, size, 0, heap[size]);
    }
}
