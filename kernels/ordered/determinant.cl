// Gaussian elimination with partial pivoting. A group copies one matrix to scratch memory, and its LANES work
// items take a column each. They all find the pivot, and keep the product of the pivots.
KERNEL {
    BIND_POINTERS;
    const int matrix = get_group_id(0), lane = get_local_id(0);
    global VALUE *a = {{ scratch }} + matrix * SIDE * SIDE;
    for (int at = lane; at < SIDE * SIDE; at += LANES) a[at] = element(matrix, at);
    VALUE product = 1;
    for (int step = 0; step < SIDE; step++) {
        barrier(CLK_GLOBAL_MEM_FENCE);
        int best = step;
        for (int row = step + 1; row < SIDE; row++)
            if (fabs(a[row * SIDE + step]) > fabs(a[best * SIDE + step]) || isnan(a[row * SIDE + step])) best = row;
        const VALUE pivot = a[best * SIDE + step];
        product *= best == step ? pivot : -pivot;
        // The column of this step is only read, so its rows are swapped in the reading.
        for (int column = step + 1 + lane; column < SIDE; column += LANES) {
            const VALUE top = a[best * SIDE + column];
            a[best * SIDE + column] = a[step * SIDE + column];
            a[step * SIDE + column] = top;
        }
        for (int row = step + 1; row < SIDE && pivot != 0; row++) {
            const VALUE factor = a[(row == best ? step : row) * SIDE + step] / pivot;
            for (int column = step + 1 + lane; column < SIDE; column += LANES)
                a[row * SIDE + column] -= factor * a[step * SIDE + column];
        }
    }
    if (lane == 0) store1(matrix, epilogue1(matrix, product));
}
