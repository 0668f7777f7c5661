// Winograd in one CPU kernel. A work item transforms a block of tiles, multiplies at each point and transforms back,
// all in its core's cache. Each point's product overwrites the input of the point before it.
{% from "contraction/registers.cl" import product, register_tile %}
{% from "contraction/winograd_transform.cl" import transform %}
{{ register_tile(width) }}
#define POINTS ((STRIDE + 2) * (STRIDE + 2))
#define POINT_WEIGHTS ((OUTPUTS + TILE_VECTORS * WIDTH - 1) / (TILE_VECTORS * WIDTH) * TILE_VECTORS * WIDTH * CHANNELS)
#define EACH_TILE \
    ROLLED for (uint t = 0, tile = first; t < count; t++, tile++)
#define PLACE_TILE const int batch = tile / (DOWN * ACROSS), y = tile / ACROSS % DOWN * STRIDE, x = tile % ACROSS * STRIDE
// The last vector overlaps the one before it.
#define EACH_VECTOR(size) ROLLED for (int wanted = 0, c = 0; wanted < size; wanted += WIDTH, c = min(wanted, size - WIDTH))

KERNEL {
    BIND_POINTERS;
    // The spare row keeps the points in different cache sets.
    float spectrum[POINTS + 1][BLOCK | 1][PITCH] __attribute__((aligned(64)));
    const uint first = get_group_id(0) * TILES / BLOCKS, count = (get_group_id(0) + 1) * TILES / BLOCKS - first;

    EACH_TILE EACH_VECTOR(CHANNELS) {
        PLACE_TILE;
        {%+ call transform(inward, "load(batch, y + i, x + j, c)", "ROLLED") %}
            vstore{{ width }}(line[j], 0, spectrum[i * TO + j + 1][t] + c);
        {% endcall +%}
    }
    // Rows past the edge are multiplied but never stored. Stale bytes there could be slow denormals.
    const int passes = (count + TILE_ROWS - 1) / TILE_ROWS;
    ROLLED for (int point = 1; point <= POINTS; point++) ROLLED for (int t = count; t < passes * TILE_ROWS; t++)
        EACH_VECTOR(CHANNELS) vstore{{ width }}((vector_t)0, 0, spectrum[point][t] + c);

    const int pace = TILE_VECTORS * sizeof(vector_t) / passes;
    ROLLED for (int point = 0; point < POINTS; point++) {
        global const float *weights = WEIGHTS + point * POINT_WEIGHTS;
        global const char *ahead = (global const char *)(weights + POINT_WEIGHTS);
        ROLLED for (int t = 0; t < count; t += TILE_ROWS) {
{% for rows in ("TILE_ROWS", "TILE_ROWS / 2") %}
            {{ "if (count - t > TILE_ROWS / 2)" if loop.first else "else" }} {
                {%+ call product(rows, "TILE_VECTORS", "(spectrum[point + 1] + t)", "CHANNELS", "weights", "OUTPUTS", ", PREFETCH_FAR(ahead), ahead += pace") %}
                    vstore{{ width }}(c[i][j], 0, spectrum[point][t + i] + n);
                {% endcall +%}
            }
{% endfor %}
        }
    }

    EACH_TILE EACH_VECTOR(OUTPUTS) {
        PLACE_TILE;
        {%+ call transform(outward, "vload%d(0, spectrum[i * FROM + j][t] + c)" % width, "ROLLED") %}
            if (y + i < HEIGHT && x + j < LENGTH)
                store{{ width }}(batch, y + i, x + j, c, epilogue{{ width }}(batch, y + i, x + j, c, line[j]));
        {% endcall +%}
    }
}
