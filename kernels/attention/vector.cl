// One work item takes a block of one head's queries, and the keys KEYS at a time. Keys are transposed once, so that
// both products are register tiles and a row of scores lies along vectors. The softmax is online: when a row's
// largest score grows, what it has summed so far is scaled down.
{% from "contraction/registers.cl" import multiply, register_tile %}
{{ register_tile(width) }}
#define DEPTH_VECTORS ((DEPTH + WIDTH - 1) / WIDTH)
#define VALUE_VECTORS ((VALUE_DEPTH + VALUE_PANEL * WIDTH - 1) / (VALUE_PANEL * WIDTH) * VALUE_PANEL)

// Rows are read in the widest pieces that they divide into.
#define COPY_ROW(to, load, row, depth, piece_t) \
    for (int k = 0; k < depth; k += LANES_IN(piece_t)) *(piece_t *)((float *)(to) + k) = load(batch, row, k)
#define LANES_IN(piece_t) (int)(sizeof(piece_t) / sizeof(float))

{% macro score_panel(vectors) %}
for (; first + {{ vectors }} <= key_vectors; first += {{ vectors }}) {
                enum { VECTORS = {{ vectors }} };
                vector_t c[ROWS][VECTORS];
                EACH_SUM(ROWS) c[i][j] = 0;
                ROLLED for (int k = 0; k < DEPTH; k++) {{ multiply("ROWS", "((const float *)queries[row + i])[k]", "keys[first + j][k]") }}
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

            ROLLED for (int i = 0; i < ROWS; i++) {
                const int m = min(m0 + row + i, M - 1), whole = count / WIDTH;
                vector_t top = largest[row + i];
                for (int n = 0; n < whole; n++) top = max(top, scores[i][n] = score(batch, m, n0 + n * WIDTH, scores[i][n]));
                float highest = max_of_lanes(top), *singles = (float *)scores[i];
                ROLLED for (int n = whole * WIDTH; n < count; n++)
                    highest = max(highest, singles[n] = score_single(batch, m, n0 + n, singles[n]));
                shrink[i] = n0 ? exp_float(largest[row + i] - highest) : 1, largest[row + i] = highest;
            }
            for (int n = 0; n < key_vectors; n++) UNROLL for (int i = 0; i < ROWS; i++) {
                const int{{ width }} lanes = (int{{ width }})({{ range(width) | join(", ") }});
                scores[i][n] = lanes < count - n * WIDTH ? exp_float{{ width }}(scores[i][n] - largest[row + i]) : 0;
                totals[row + i] = totals[row + i] * (n ? 1 : shrink[i]) + scores[i][n];
            }

            ROLLED for (int e = 0; e < VALUE_VECTORS; e += VALUE_PANEL) {
                enum { VECTORS = VALUE_PANEL };
                vector_t c[ROWS][VECTORS];
                EACH_SUM(ROWS) c[i][j] = sums[row + i][e + j] * shrink[i];
                ROLLED for (int n = 0; n < count; n++) {{ multiply("ROWS", "((const float *)scores[i])[n]", "values[n][e + j]") }}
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
