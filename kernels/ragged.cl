// The result is ROWS of VECTORS. Each work item takes SHARE vectors of one row, and loops over that row's own count.
KERNEL {
    BIND_POINTERS;
    const uint first = get_global_id(0) * SHARE;
    const int row = first / VECTORS;
    if (row >= ROWS) return;
    const int steps = count(row);
    for (int vector = 0; vector < SHARE; vector++) {
        const int column = (first % VECTORS + vector) * {{ width }};
        vector_t so_far = start(row);
        for (int step = 0; step < steps; step++) so_far = advance(row, column, step, so_far);
        store{{ width }}(row, column, epilogue{{ width }}(row, column, so_far));
    }
}
