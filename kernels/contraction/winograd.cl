// One of Winograd's two transforms. Each work item takes STEPS vectors of one tile's channels.
{% from "contraction/winograd_transform.cl" import transform %}
{% set pixel = "batch, y + i, x + j, c" %}
{% set from, to = (pixel, "i * TO + j, tile, c") if inward else ("i * FROM + j, tile, c", pixel) %}
KERNEL {
    BIND_POINTERS;
    const uint item = get_global_id(0), per_tile = CHANNELS / (WIDTH * STEPS), tile = item / per_tile;
    if (tile >= TILES) return;
    const int batch = tile / (DOWN * ACROSS), y = tile / ACROSS % DOWN * STRIDE, x = tile % ACROSS * STRIDE;
    for (int step = 0, c = item % per_tile * WIDTH * STEPS; step < STEPS; step++, c += WIDTH) {
        {%+ call transform(matrix, "load(%s)" % from, "ROLLED" if cpu else "UNROLL") %}
            {{ "" if inward else "if (y + i < HEIGHT && x + j < LENGTH)" }}
                store{{ width }}({{ to }}, epilogue{{ width }}({{ to }}, line[j]));
        {% endcall +%}
    }
}
