// A CPU's map. A work item takes ROWS_EACH short rows, or one piece of a long one. What depends only on the row is
// computed once, and the loop over a short row unrolls, which turns its columns into constants.
KERNEL {
    BIND_POINTERS;
    const uint item = get_global_id(0), pieces = (COLUMNS - 1) / PIECE + 1;
    const int first = item / pieces * ROWS_EACH, start = item % pieces * PIECE, length = min(PIECE, COLUMNS - start);
    for (int row = first; row < first + min(ROWS_EACH, ROWS - first); row++) {
{% if not short %}
        {{ "UNROLL " if unrolls }}for (int at = 0; at + WIDTH <= length; at += WIDTH) compute_vector(row, start + at);
{% endif %}
{% if ragged %}
{% if not short %}
        if (COLUMNS >= WIDTH) {
            if (length % WIDTH) compute_vector(row, COLUMNS - WIDTH);
        } else
{% endif %}
        {{ "UNROLL " if short }}for (int single = 0; single < COLUMNS; single++) compute_single(row, single);
{% endif %}
    }
}
