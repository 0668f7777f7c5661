// A group takes ROWS rows of the batch in one direction through every step, and keeps their states beside it.
// In each stage, work items first multiply: each takes a vector of units and one of SLICES parts of the sum.
// After a barrier, each takes a vector of one row's units, adds up the parts and updates the states.
{% set near = "volatile global" if spills else "local" %}
#define WAIT barrier({{ "CLK_GLOBAL_MEM_FENCE" if spills else "CLK_LOCAL_MEM_FENCE" }})
#define VECTORS (UNITS / WIDTH)
#define STATE(number, r) (held + ((number) * ROWS + (r)) * VECTORS)
#define PART(matrix, slice, r) STATE(STATES + (matrix) * SLICES + (slice), r)
#define EACH_VECTOR_OF_A_ROW \
    for (int at = item, r, vector, row, unit; r = at / VECTORS, vector = at % VECTORS, \
         row = first_row + r, unit = vector * WIDTH, r < ROWS && row < BATCH; at += THREADS)

KERNEL {
    BIND_POINTERS;
    const int item = get_local_id(0), direction = get_group_id(0) % DIRECTIONS;
    const int first_row = get_group_id(0) / DIRECTIONS * ROWS;
{% if spills %}
    {{ near }} vector_t *held = ({{ near }} vector_t *)(SCRATCH + get_group_id(0) * HELD);
{% else %}
    local vector_t held[HELD / WIDTH];
{% endif %}
    for (int at = item; at < STATES * ROWS * VECTORS; at += THREADS)  // spare rows repeat the last
        held[at] = initial(direction, min(first_row + at / VECTORS % ROWS, BATCH - 1), at % VECTORS * WIDTH, at / VECTORS / ROWS);

    for (int step = 0; step < STEPS; step++) {
{% for source, matrices, depth, updated in stages %}
{% set stage = loop.index0 %}
        WAIT;
        for (int at = item; at < SLICES * VECTORS; at += THREADS) {
            const int vector = at % VECTORS, slice = at / VECTORS;
            vector_t sums[ROWS][{{ matrices }}];
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < {{ matrices }}; m++) sums[r][m] = 0;
            _Pragma("unroll 4") for (int k = slice; k < {{ depth }}; k += SLICES) {
                UNROLL for (int m = 0; m < {{ matrices }}; m++) {
                    const vector_t weight = weight{{ stage }}(direction, vector * WIDTH, k, m);
                    UNROLL for (int r = 0; r < ROWS; r++) sums[r][m] += (({{ near }} value_t *)STATE({{ source }}, r))[k] * weight;
                }
            }
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int m = 0; m < {{ matrices }}; m++) PART(m, slice, r)[vector] = sums[r][m];
        }
        WAIT;
        EACH_VECTOR_OF_A_ROW {
            const int steps = row_length(row), time = BACKWARDS >> direction & 1 ? steps - 1 - step : step;
            if (step >= steps) {
{% if loop.last %}
                emit(direction, row, unit, step, 0);
{% endif %}
                continue;
            }
            vector_t products[{{ matrices }}], old[STATES];
            UNROLL for (int m = 0; m < {{ matrices }}; m++) {
                products[m] = PART(m, 0, r)[vector];
                for (int slice = 1; slice < SLICES; slice++) products[m] += PART(m, slice, r)[vector];
            }
            UNROLL for (int i = 0; i < STATES; i++) old[i] = STATE(i, r)[vector];
{% for state in updated %}
            const vector_t new{{ state }} = update{{ stage }}_{{ state }}(direction, row, unit, time{% for m in range(matrices) %}, products[{{ m }}]{% endfor %}{% for i in range(states) %}, old[{{ i }}]{% endfor %});
{% endfor %}
{% for state in updated %}
            STATE({{ state }}, r)[vector] = new{{ state }};
{% endfor %}
{% if loop.last %}
            emit(direction, row, unit, time, new0);
{% endif %}
        }
{% endfor %}
    }
    WAIT;
    EACH_VECTOR_OF_A_ROW for (int i = 0; i < STATES; i++) emit(direction, row, unit, STEPS + i, STATE(i, r)[vector]);
}
