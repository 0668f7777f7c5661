// Winograd's inner product: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. See pairing.py.
// A slice is cut in thirds. The first two are paired, on the adders, while the multipliers also take the last.
#define THIRD(depth) ((depth) / (3 * WIDTH) * WIDTH)
#define HEADER ((K + WIDTH - 1) / WIDTH * WIDTH + WIDTH)  // a scale for each k, and the limit on a row's size
#define PANEL_ROWS (K + SLICES + 1)                       // the weights, b0 b1 for each slice, and the columns' scales

// Scales a tile's rows by powers of two, to the size of the weights, and sums a0 a1.
// Gives false if a row is too small, too large or not finite: the tile is then multiplied plainly.
INLINE bool balance(vector_t (*rows)[PITCH / WIDTH], float *scales, float *terms, global const float *header, int k0, int depth) {
    const int third = THIRD(depth) / WIDTH, vectors = depth / WIDTH;
    global const vector_t *by_k = (global const vector_t *)(header + k0);
    vector_t squares[ROWS], products[ROWS];
    float inverses[ROWS];
    bool all_fit = true;
    UNROLL for (int i = 0; i < ROWS; i++) squares[i] = products[i] = 0;
    ROLLED for (int k = 0; k < vectors; k++) UNROLL for (int i = 0; i < ROWS; i++) {
        const vector_t x = rows[i][k] * by_k[k];
        squares[i] += x * x;
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
        const float mean_square = sum_of_lanes(squares[i]) * (1.0f / depth);
        const bool fits = mean_square > 0x1p-100f & mean_square < header[HEADER - 1];
        const int exponent = fits ? (as_int(mean_square) >> 24) - 63 : 0;
        scales[i] = as_float((127 + exponent) << 23), inverses[i] = as_float((127 - exponent) << 23);
        all_fit &= fits;
    }
    ROLLED for (int k = 0; k < third; k++) UNROLL for (int i = 0; i < ROWS; i++) {
        rows[i][k] = rows[i][k] * by_k[k] * inverses[i];
        rows[i][third + k] = rows[i][third + k] * by_k[third + k] * inverses[i];
        products[i] += rows[i][k] * rows[i][third + k];
    }
    ROLLED for (int k = 2 * third; k < vectors; k++) UNROLL for (int i = 0; i < ROWS; i++)
        rows[i][k] = rows[i][k] * by_k[k] * inverses[i];
    UNROLL for (int i = 0; i < ROWS; i++) terms[i] = sum_of_lanes(products[i]);
    return all_fit;
}

#define MULTIPLY_IN_PAIRS(rows) \
    const long third = THIRD(depth); \
    EACH_SUM(rows) c[i][j] = WEIGHT(PANEL_AT(panel, K + k0 / SLICE), j) - row_terms[tile * ROWS + i]; \
    ROLLED for (weight_t *stop = b + third * PANEL; b != stop; a++, b += PANEL) { \
        PREFETCH_AHEAD; \
        EACH_SUM(rows) c[i][j] += (a[i * PITCH] + WEIGHT(b + third * PANEL, j)) * (a[i * PITCH + third] + WEIGHT(b, j)); \
        {{ multiply("rows", "a[i * PITCH + 2 * third]", "WEIGHT(b + 2 * third * PANEL, j)") }} \
    } \
    a += 2 * third, b += 2 * third * PANEL
