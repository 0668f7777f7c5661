// The output is rows of COLUMNS elements, cut into vectors of WIDTH. Each work item takes STEPS vectors in a row.
KERNEL {
    BIND_POINTERS;
{% if flat %}
    const uint per_row = (COLUMNS + WIDTH - 1) / WIDTH, first = get_global_id(0) * STEPS;
    int row = ONE_ROW ? 0 : first / per_row, column = (first - row * per_row) * WIDTH;
{% else %}
    // A group is a patch of columns and rows, and may reach past the edge.
    int row = get_global_id(1), column = get_global_id(0) * WIDTH;
    const uint first = row * ((COLUMNS + WIDTH - 1) / WIDTH) + get_global_id(0);
    if (column >= COLUMNS) return;
{% endif %}
    for (int left = min(STEPS, VECTORS - (int)first); left > 0; left--) {
{% if not ragged %}
        compute_vector(row, column);
{% else %}
{% if not short %}
        if (column + WIDTH <= COLUMNS) compute_vector(row, column);
        else
{% endif %}
        for (int single = column; single < COLUMNS; single++) compute_single(row, single);
{% endif %}
        column += WIDTH;
        if (!ONE_ROW && column >= COLUMNS) row++, column = 0;
    }
}
