// One work item takes a block of one head's queries, and the keys KEYS at a time. Keys are transposed once, so that
// both products are register tiles and a row of scores lies along vectors. The softmax is online: when a row's
// largest score grows, what it has summed so far is scaled down.
{% from "contraction/registers.cl" import multiply, register_tile %}
{% from "library/exponential.cl" import split_exponential %}
{{ register_tile(width) }}
#define DEPTH_VECTORS ((DEPTH + WIDTH - 1) / WIDTH)
#define VALUE_VECTORS ((VALUE_DEPTH + VALUE_PANEL * WIDTH - 1) / (VALUE_PANEL * WIDTH) * VALUE_PANEL)

// Rows are read in the widest pieces that they divide into.
#define COPY_ROW(to, load, row, depth, piece_t) \
    for (int k = 0; k < depth; k += LANES_IN(piece_t)) *(piece_t *)((float *)(to) + k) = load(batch, row, k)
#define LANES_IN(piece_t) (int)(sizeof(piece_t) / sizeof(float))

// exp(x) for x up to 0, which is exactly 0 from -88 down.
INLINE vector_t decay(vector_t x) {
    x = x < -88.0f ? -88.0f : x;
{{ split_exponential("x", width) }}
    const vector_t scale = as_float{{ width }}((power + 127) << 23);
    return scale + scale * rest;
}

{% macro score_panel(vectors) %}
for (; first + {{ vectors }} <= key_vectors; first += {{ vectors }}) {
                enum { VECTORS = {{ vectors }} };
                vector_t c[ROWS][VECTORS];
                EACH_SUM(ROWS) c[i][j] = 0;
                const float *a = (const float *)queries[row];
                ROLLED for (const vector_t *b = keys[first], *end = b + DEPTH; b != end; a++, b++)
                    {{ multiply("ROWS", "a[i * DEPTH_VECTORS * WIDTH]", "b[j * DEPTH_VECTORS * WIDTH]") }}
                EACH_SUM(ROWS) scores[i][first + j] = c[i][j];
            }
{%- endmacro %}
KERNEL {
    BIND_POINTERS;
    const uint down = get_group_id(0) % DOWN, batch = get_group_id(0) / DOWN;
    const ulong all_tiles = (M + ROWS - 1) / ROWS;
    const int m0 = down * all_tiles / DOWN * ROWS, rows = (down + 1) * all_tiles / DOWN * ROWS - m0;

    vector_t queries[MAX_ROWS][DEPTH_VECTORS], sums[MAX_ROWS][VALUE_VECTORS], totals[MAX_ROWS];
    vector_t keys[KEYS / WIDTH][DEPTH_VECTORS * WIDTH], values[KEYS][VALUE_VECTORS], scores[ROWS][KEYS / WIDTH];
    float largest[MAX_ROWS], shrink[ROWS];
    for (int row = 0; row < rows; row++) {
        COPY_ROW(queries[row], load_q, min(m0 + row, M - 1), DEPTH, key_t);
        UNROLL for (int j = 0; j < VALUE_VECTORS; j++) sums[row][j] = 0;
        totals[row] = 0, largest[row] = -FLT_MAX;
    }

    for (int n0 = 0; n0 < LENGTH; n0 += KEYS) {
        const int count = min(KEYS, LENGTH - n0), key_vectors = (count + WIDTH - 1) / WIDTH;
        for (int n = 0; n < key_vectors; n++) {
            vector_t lines[WIDTH][DEPTH_VECTORS], square[WIDTH];
            ROLLED for (int i = 0; i < WIDTH; i++)
                COPY_ROW(lines[i], load_k, min(n0 + n * WIDTH + i, LENGTH - 1), DEPTH, key_t);
            ROLLED for (int k = 0; k < DEPTH_VECTORS; k++) {
                UNROLL for (int i = 0; i < WIDTH; i++) square[i] = lines[i][k];
                transpose_float{{ width }}(square);
                UNROLL for (int i = 0; i < WIDTH; i++) keys[n][k * WIDTH + i] = square[i];
            }
        }
        for (int n = 0; n < count; n++) {
            UNROLL for (int j = VALUE_DEPTH / WIDTH; j < VALUE_VECTORS; j++) values[n][j] = 0;
            COPY_ROW(values[n], load_v, n0 + n, VALUE_DEPTH, value_t);
        }

        for (int row = 0; row < rows; row += ROWS) {
            int first = 0;
            {{ score_panel("KEY_PANEL") }}
            {{ score_panel(1) }}

            vector_t tops[ROWS], row_totals[ROWS];
            UNROLL for (int i = 0; i < ROWS; i++) tops[i] = largest[row + i];
            ROLLED for (int n = 0; n < count / WIDTH; n++) UNROLL for (int i = 0; i < ROWS; i++)
                tops[i] = max(tops[i], scores[i][n] = score(batch, min(m0 + row + i, M - 1), n0 + n * WIDTH, scores[i][n]));
            if (count % WIDTH) {
                ROLLED for (int i = 0; i < ROWS; i++) {
                    float *singles = (float *)scores[i];
                    ROLLED for (int n = count / WIDTH * WIDTH; n < count; n++)
                        singles[n] = score_single(batch, min(m0 + row + i, M - 1), n0 + n, singles[n]);
                }
                const int{{ width }} inside = (int{{ width }})({{ range(width) | join(", ") }}) < count % WIDTH;
                UNROLL for (int i = 0; i < ROWS; i++)
                    tops[i] = max(tops[i], scores[i][count / WIDTH] = inside ? scores[i][count / WIDTH] : -INFINITY);
            }
            UNROLL for (int i = 0; i < ROWS; i++) {
                tops[i] = max_of_lanes(tops[i]);
                shrink[i] = n0 ? decay(largest[row + i] - tops[i]).s0 : 1, largest[row + i] = tops[i].s0;
                row_totals[i] = totals[row + i] * shrink[i];
            }
            ROLLED for (int n = 0; n < key_vectors; n++) UNROLL for (int i = 0; i < ROWS; i++)
                row_totals[i] += scores[i][n] = decay(scores[i][n] - tops[i]);
            UNROLL for (int i = 0; i < ROWS; i++) totals[row + i] = row_totals[i];

            ROLLED for (int e = 0; e < VALUE_VECTORS; e += VALUE_PANEL) {
                enum { VECTORS = VALUE_PANEL };
                vector_t c[ROWS][VECTORS];
                EACH_SUM(ROWS) c[i][j] = sums[row + i][e + j] * shrink[i];
                const vector_t *b = values[0] + e;
                ROLLED for (const float *a = (const float *)scores, *end = a + count; a != end; a++, b += VALUE_VECTORS)
                    {{ multiply("ROWS", "a[i * KEYS]", "b[j]") }}
                EACH_SUM(ROWS) sums[row + i][e + j] = c[i][j];
            }
        }
    }

    for (int row = 0, m = m0; row < rows && m < M; row++, m++) {
        const float total = sum_of_lanes(totals[row]), inverse = 1 / total;
        for (int e = 0; e < VALUE_DEPTH; e += LANES_IN(value_t)) {
            const value_t mean = ZERO_IF_EMPTY && !(total > 0) ? 0 : *(value_t *)((float *)sums[row] + e) * inverse;
            store{{ value_lanes }}(batch, m, e, epilogue{{ value_lanes }}(batch, m, e, mean));
        }
    }
}
