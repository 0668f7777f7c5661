// A product, a window over its result and, if `projects`, a product of that. A work item takes a band of lines of
// the output. It keeps only the lines of the first product that its windows still need, in a ring with the padding
// written in, so that nothing but the chain's two ends leaves the core's own cache.
// Everywhere, a last tile, strip or vector overlaps the one before it.
{% from "contraction/registers.cl" import product, register_tile %}
{% from "strip.cl" import add_window_row %}
{{ register_tile(width) }}
{% include "contraction/rows.cl" +%}
#define PITCH ((CHANNELS + WIDTH - 1) / WIDTH * WIDTH)
#define EACH_PIECE(at, step, size) \
    for (int wanted = 0, at = 0; wanted < (size); wanted += step, at = (size) % (step) ? min(wanted, (size) - (step)) : wanted)

KERNEL {
    BIND_POINTERS;
    float ring[RING][RING_LENGTH][PITCH] __attribute__((aligned(64)));
    float rows_of_a[FIRST_ROWS][(DEPTH + WIDTH - 1) / WIDTH * WIDTH] __attribute__((aligned(64)));
{% if projects %}
    float middle[MAX_LENGTH][PITCH] __attribute__((aligned(64)));
{% endif %}
    for (int row = 0; row < RING; row++) for (int x = 0; x < RING_LENGTH; x++) if (x < LEFT || x >= LEFT + SOURCE_LENGTH)
        for (int c = 0; c < PITCH; c += WIDTH) vstore{{ width }}(start(0), 0, ring[row][x] + c);

    const int first = get_group_id(0) * LINES / BANDS, last = (get_group_id(0) + 1) * LINES / BANDS;
    for (int line = first, made = 0; line < last; line++) {
        const int image = line / HEIGHT, top = line % HEIGHT * STRIDE - TOP;
        if (line % HEIGHT == 0) made = 0;
        for (made = max(made, top); made < min(top + RING, SOURCE_HEIGHT); made++) {
            float (*to)[PITCH] = ring[(uint)made % RING] + LEFT;
            EACH_PIECE(x, FIRST_ROWS, SOURCE_LENGTH) {
                const int m = (image * SOURCE_HEIGHT + made) * SOURCE_LENGTH + x;
                ROLLED for (int i = 0; i < FIRST_ROWS; i++) copy_row(ARGUMENTS, rows_of_a[i], 0, m + i, 0, DEPTH);
                {%+ call product("FIRST_ROWS", "FIRST_VECTORS", "rows_of_a", "DEPTH", "FIRST_WEIGHTS", "CHANNELS") %}
                    vstore{{ width }}(after_first(m + i, n, c[i][j]), 0, to[x + i] + n);
                {% endcall +%}
            }
        }

        EACH_PIECE(x, STRIP, LENGTH) EACH_PIECE(c, WIDTH, CHANNELS) {
            vector_t totals[STRIP];
            UNROLL for (int i = 0; i < STRIP; i++) totals[i] = start(line);
            ROLLED for (int row = 0; row < WINDOW_ROWS; row++) {
                const int y = top + row * DILATION;
                if (y < 0 || y >= SOURCE_HEIGHT) continue;
                const float *from = ring[(uint)y % RING][x * STEP] + c;
{{ add_window_row(columns, weighted, "vload%d(0, from + %%d * PITCH)" % width) }}
            }
            UNROLL for (int i = 0; i < STRIP; i++)
{% if projects %}
                vstore{{ width }}(after_window(line, x + i, c, totals[i]), 0, middle[x + i] + c);
        }

        EACH_PIECE(x, LAST_ROWS, LENGTH) {
                const int m = line * LENGTH + x;
                {%+ call product("LAST_ROWS", "LAST_VECTORS", "(middle + x)", "CHANNELS", "LAST_WEIGHTS", "OUTPUTS") %}
                    store{{ width }}(m + i, n, epilogue{{ width }}(m + i, n, c[i][j]));
                {% endcall +%}
{% else %}
                store{{ width }}(line, x + i, c, epilogue{{ width }}(line, x + i, c, totals[i]));
{% endif %}
        }
    }
}
