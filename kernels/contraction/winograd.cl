// One of Winograd's two transforms: y = T x T', for a tile x of FROM x FROM pixels. T is written into the source.
// Each work item takes STEPS vectors of one tile's channels.
{% macro combination(row, term) %}
{% for factor in row %}{% if factor %} {{ "-" if factor < 0 else "+" }} {{ "%rf * " % (factor | abs) if factor | abs != 1 }}{{ term % loop.index0 }}{% endif %}{% endfor %}
{% endmacro %}
KERNEL {
    BIND_POINTERS;
    const uint item = get_global_id(0), per_tile = CHANNELS / (WIDTH * STEPS), tile = item / per_tile;
    if (tile >= TILES) return;
    const int batch = tile / (DOWN * ACROSS), y = tile / ACROSS % DOWN * STRIDE, x = tile % ACROSS * STRIDE;
    for (int step = 0, c = item % per_tile * WIDTH * STEPS; step < STEPS; step++, c += WIDTH) {
        vector_t halfway[TO][FROM];
        UNROLL for (int j = 0; j < FROM; j++) {
            vector_t column[FROM];
            UNROLL for (int i = 0; i < FROM; i++)
                column[i] = {{ "load(batch, y + i, x + j, c)" if inward else "load(i * FROM + j, tile, c)" }};
{% for row in matrix %}
            halfway[{{ loop.index0 }}][j] ={{ combination(row, "column[%d]") }};
{% endfor %}
        }
        {{ "ROLLED" if cpu else "UNROLL" }} for (int i = 0; i < TO; i++) {
            vector_t line[TO];
{% for row in matrix %}
            line[{{ loop.index0 }}] ={{ combination(row, "halfway[i][%d]") }};
{% endfor %}
{% set at = "i * TO + j, tile, c" if inward else "batch, y + i, x + j, c" %}
            UNROLL for (int j = 0; j < TO; j++){{ "" if inward else " if (y + i < HEIGHT && x + j < LENGTH)" }}
                store{{ width }}({{ at }}, epilogue{{ width }}({{ at }}, line[j]));
        }
    }
}
