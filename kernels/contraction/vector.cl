// One work item computes a block of the result. For each slice of K it copies its rows of A to private memory,
// whatever view they come through, and then multiplies them by each of its panels of B, a register tile at a time.
// With AVX-512, the next panel is prefetched while one is in use, so that weights arrive from memory at no cost.
{% from "contraction/registers.cl" import multiply, register_tile %}
{{ register_tile(width, scalar) }}
typedef {{ scalar }} scalar_t;
{% if shorts %}
// A lane holds two neighbours along K. Compilers know this pattern, and make one instruction of it (pmaddwd).
#define STEPS(depth) (((depth) + 1) / 2)
#define PAIR(word) (vector_t)as_int(vload2(0, (const short *)&(word)))  // read with the type that it was written with
INLINE vector_t dot_pairs(vector_t a, vector_t b) {
    const vector_t low = convert_int{{ width }}(as_short{{ width }}(a.lo)) * convert_int{{ width }}(as_short{{ width }}(b.lo));
    const vector_t high = convert_int{{ width }}(as_short{{ width }}(a.hi)) * convert_int{{ width }}(as_short{{ width }}(b.hi));
    return (vector_t)(low.even, high.even) + (vector_t)(low.odd, high.odd);
}
{% else %}
#define STEPS(depth) (depth)
{% endif %}
{% macro step(rows, a, b) %}
{{- "EACH_SUM(%s) c[i][j] += dot_pairs(PAIR(%s), %s);" % (rows, a, b) if shorts else multiply(rows, a, b) -}}
{% endmacro %}
#define PANEL (VECTORS * WIDTH)
#define PITCH ((STEPS(SLICE) + WIDTH - 1) / WIDTH * WIDTH + WIDTH)  // the spare vector keeps rows in different cache sets
#define SLICES ((K + SLICE - 1) / SLICE)
{% if paired %}
{% include "contraction/pairing.cl" +%}
{% else %}
#define HEADER 0
#define PANEL_ROWS K
{% endif %}
{% if half_weights %}
#define WEIGHT(from, j) load_half{{ width }}(from + (j) * WIDTH, 1, 1)
{% elif packed %}
#define WEIGHT(from, j) ((global const vector_t *)(from))[j]
{% else %}
#define WEIGHT(from, j) ((const vector_t *)(from))[j]
{% endif %}

{% include "contraction/rows.cl" +%}

{% if turned %}
// Runs the epilogue on a block's sums for one panel, turning them a square at a time. The last overlaps the one before.
INLINE void finish(PARAMETERS, int batch, int m0, int rows, int n0, const vector_t (*sums)[VECTORS]) {
    ROLLED for (int j = 0, n = n0; j < VECTORS && n < N; j++, n += WIDTH) {
        const int columns = min(WIDTH, N - n);
        if (rows < WIDTH) ROLLED for (int i = 0; i < rows; i++) ROLLED for (int c = 0; c < columns; c++)
            store1(batch, m0 + i, n + c, epilogue1(batch, m0 + i, n + c, ((const scalar_t *)&sums[i][j])[c]));
        else ROLLED for (int next = 0; next < rows; next += WIDTH) {
            const int row = min(next, rows - WIDTH);
            vector_t square[WIDTH];
            UNROLL for (int i = 0; i < WIDTH; i++) square[i] = sums[row + i][j];
            transpose_{{ scalar }}{{ width }}(square);
            ROLLED for (int c = 0; c < columns; c++)
                store{{ width }}(batch, m0 + row, n + c, epilogue{{ width }}(batch, m0 + row, n + c, square[c]));
        }
    }
}
{% else %}
// Runs the epilogue on one vector of sums. The last of a row is cut into ever narrower ones.
INLINE void finish(PARAMETERS, int batch, int m, int n, const scalar_t *sums) {
    if (N % PANEL == 0 || n + WIDTH <= N) {
        store{{ width }}(batch, m, n, epilogue{{ width }}(batch, m, n, *(const vector_t *)sums));
        return;
    }
{% for each in tails if each > 1 %}
    if (n + {{ each }} <= N) {
        store{{ each }}(batch, m, n, epilogue{{ each }}(batch, m, n, vload{{ each }}(0, sums)));
        n += {{ each }}, sums += {{ each }};
    }
{% endfor %}
{% if 1 in tails %}
    ROLLED for (; n < N; n++, sums++) store1(batch, m, n, epilogue1(batch, m, n, *sums));
{% endif %}
}
{% endif %}

{% macro sum_tile(rows) %}
vector_t c[{{ rows }}][VECTORS];
                    const scalar_t *a = (const scalar_t *)rows_of_a[tile * ROWS];
                    weight_t *b = weights, *end = weights + STEPS(depth) / 2 * 2 * PANEL;
                    EACH_SUM({{ rows }}) c[i][j] = 0;
{% if paired %}
                    if (pairs[tile]) { MULTIPLY_IN_PAIRS({{ rows }}); }
{% endif %}
                    ROLLED for (; b != end; a += 2, b += 2 * PANEL) {
                        PREFETCH_AHEAD;
                        {{ step(rows, "a[i * PITCH]", "WEIGHT(b, j)") }}
                        {{ step(rows, "a[i * PITCH + 1]", "WEIGHT(b + PANEL, j)") }}
                    }
                    if (STEPS(K) % 2 && STEPS(depth) % 2) {{ step(rows, "a[i * PITCH]", "WEIGHT(b, j)") }}
{% if paired %}
                    EACH_SUM({{ rows }}) c[i][j] *= row_scales[tile * ROWS + i];
{% endif %}
                    if (k0 > 0) EACH_SUM({{ rows }}) c[i][j] += sums[i][j];
                    EACH_SUM({{ rows }}) sums[i][j] = c[i][j];
{%- endmacro %}
{% macro stage(load, n) %}
{% if shorts -%}
(({{ load }}(batch, k0 + 2 * k, {{ n }}) & 0xFFFF) | (K % 2 && 2 * k + 1 == depth ? 0 : {{ load }}(batch, k0 + 2 * k + 1, {{ n }}) << 16))
{%- else -%}
{{ load }}(batch, k0 + k, {{ n }})
{%- endif %}
{% endmacro %}
{% if packed %}
#define weight_t global const {{ "ushort" if half_weights else scalar }}
#define PANEL_AT(panel, k) (own_weights + HEADER + ((long)(panel) * PANEL_ROWS + (k)) * PANEL)
{% else %}
#define weight_t const scalar_t
{% endif %}
{% if fetches == "rows" %}
#define PREFETCH_AHEAD PREFETCH_FAR(ahead), {{ "PREFETCH_FAR(ahead + 64), " if paired }}ahead += pace
{% elif fetches == "weights" %}
// Few rows use a panel up sooner. That is asked here, since a program for it would be a build at the first short batch.
#define FEW_ROWS (M <= 64)
#define PREFETCH_AHEAD \
    PREFETCH_FAR(ahead); \
    if (FEW_ROWS) UNROLL for (int line = 1; line < 6; line++) PREFETCH_FAR(ahead + 64 * line); \
    ahead += pace
{% else %}
#define PREFETCH_AHEAD
{% endif %}

KERNEL {
    BIND_POINTERS;
    const uint item = get_group_id(0), down = item % DOWN, across = item / DOWN % ACROSS, batch = item / DOWN / ACROSS;
    const ulong all_tiles = (M + ROWS - 1) / ROWS, all_panels = (N + PANEL - 1) / PANEL;
    const int m0 = down * all_tiles / DOWN * ROWS, tiles = (down + 1) * all_tiles / DOWN - m0 / ROWS;
    const int first_panel = across * all_panels / ACROSS, panels = (across + 1) * all_panels / ACROSS - first_panel;
    const int rows = min(tiles * ROWS, M - m0);
    if (tiles == 0 || panels == 0) return;

    vector_t rows_of_a[MAX_TILES * ROWS][PITCH / WIDTH];
    vector_t all_sums[ONE_SLICE ? {{ "MAX_TILES" if turned else 1 }} : MAX_TILES * MAX_PANELS][ROWS][VECTORS];
{% if packed %}
    weight_t *own_weights = WEIGHTS + batch * (HEADER + all_panels * PANEL_ROWS * PANEL);
{% else %}
    vector_t staged[STEPS(SLICE)][VECTORS];
{% endif %}
{% if paired %}
    float row_scales[MAX_TILES * ROWS], row_terms[MAX_TILES * ROWS];
    bool pairs[MAX_TILES];
{% endif %}

    for (int k0 = 0; k0 < K; k0 += SLICE) {
        const int depth = K % SLICE == 0 ? SLICE : min(SLICE, K - k0);
        ROLLED for (int row = 0; row < rows; row++) copy_row(ARGUMENTS, ({{ row_type }} *)rows_of_a[row], batch, m0 + row, k0, depth);
        // Rows past the edge are multiplied but never stored. Stale bytes there could be slow denormals.
        for (int row = rows; row < tiles * ROWS; row++)
            for (int k = 0; k < PITCH / WIDTH; k++) rows_of_a[row][k] = rows_of_a[row - 1][k];
{% if paired %}
        for (int tile = 0; tile < tiles; tile++)
            pairs[tile] = balance(rows_of_a + tile * ROWS, row_scales + tile * ROWS, row_terms + tile * ROWS, own_weights, k0, depth);
{% endif %}

        for (int panel = first_panel; panel < first_panel + panels; panel++) {
{% if packed %}
            weight_t *weights = PANEL_AT(panel, k0);
{% else %}
            weight_t *weights = (weight_t *)staged;
            for (int k = 0; k < STEPS(depth); k++) for (int j = 0, n = panel * PANEL; j < VECTORS; j++, n += WIDTH) {
                staged[k][j] = n + WIDTH <= N ? {{ stage("load_b", "n") }} : 0;
{% if tails %}
                if (n + WIDTH > N) ROLLED for (int i = 0; n + i < N; i++) ((scalar_t *)&staged[k][j])[i] = {{ stage("load_b_single", "n + i") }};
{% endif %}
            }
{% endif %}
{% if fetches == "rows" %}
            // The next block's rows lie side by side, and each slice and panel of this block fetches its share.
            const int pace = {{ 3 if paired else 2 }} * ROWS * sizeof(*A) / panels + 1;
            const long share = ((long)k0 * panels + (panel - first_panel) * depth) * rows / panels;
            global const char *ahead = (global const char *)(A + row_start(batch, m0) + (long)rows * K + share);
{% elif fetches == "weights" %}
            const bool wraps = panel + 1 == first_panel + panels && k0 + SLICE < K;
            global const char *ahead = (global const char *)(wraps ? PANEL_AT(first_panel, k0 + SLICE) : PANEL_AT(panel + 1, k0));
            const int pace = min(FEW_ROWS ? 6 * 64 : 64, {{ 3 if paired else 2 }} * PANEL * (int)sizeof(*weights) / tiles + 1);
{% endif %}
            const int first_tile = ONE_SLICE ? 0 : (panel - first_panel) * tiles;
            const bool last = k0 + SLICE >= K;
            for (int tile = 0; tile < tiles; tile++) {
                vector_t (*sums)[VECTORS] = all_sums[{{ "" if turned else "ONE_SLICE ? 0 : " }}first_tile + tile];
                const int m = m0 + tile * ROWS, height = min(ROWS, M - m);
{% if not turned %}
                if (last) ROLLED for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < VECTORS; j++)
                    prefetch_epilogue(batch, m + i, panel * PANEL + j * WIDTH);
{% endif %}
                if (height > ROWS / 2) {
                    {{ sum_tile("ROWS") }}
                } else {
                    {{ sum_tile("ROWS / 2") }}
                }
                if (last) ROLLED for (int i = 0; i < height; i++) UNROLL for (int j = 0; j < VECTORS; j++) {
{% if paired %}
                    sums[i][j] *= WEIGHT(PANEL_AT(panel, K + SLICES), j);
{% endif %}
{% if not turned %}
                    finish(ARGUMENTS, batch, m + i, panel * PANEL + j * WIDTH, (const scalar_t *)&sums[i][j]);
{% endif %}
                }
            }
{% if turned %}
            if (last) finish(ARGUMENTS, batch, m0, rows, panel * PANEL, all_sums[first_tile]);
{% endif %}
        }
    }
}
