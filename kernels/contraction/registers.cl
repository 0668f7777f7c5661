{# The CPU's register tile: c[rows][VECTORS], which products and attention share. #}
{% macro register_tile(width, scalar="float") %}
typedef {{ scalar }}{{ width }} vector_t;
#define WIDTH {{ width }}
#define EACH_SUM(rows) UNROLL for (int i = 0; i < (rows); i++) UNROLL for (int j = 0; j < VECTORS; j++)

{% for name, join in (("sum", "%s + %s"), ("max", "max(%s, %s)")) %}
INLINE {{ scalar }} {{ name }}_of_lanes(vector_t x{{ width }}) {
{% for size in (8, 4, 2, 1) if size < width %}
    const {{ scalar }}{{ size if size > 1 }} x{{ size }} = {{ join % ("x%d.lo" % (2 * size), "x%d.hi" % (2 * size)) }};
{% endfor %}
    return x1;
}
{% endfor %}
{% endmacro %}

{# One step along K. `a` is a number for each row i, and `b` a vector for each j. #}
{% macro multiply(rows, a, b) %}EACH_SUM({{ rows }}) c[i][j] += {{ a }} * {{ b }};{% endmacro %}

{# Rows `a` times all the panels of `weights`. The caller's text takes each sum c[i][j], whose first column is n. #}
{% macro product(rows, vectors, a, depth, weights, columns, each_step="") %}
ROLLED for (int n0 = 0; n0 < {{ columns }}; n0 += {{ vectors }} * WIDTH) {
                    enum { ROWS = {{ rows }}, VECTORS = {{ vectors }} };
                    global const vector_t *b = (global const vector_t *)({{ weights }} + n0 * {{ depth }});
                    const float *a = {{ a }}[0];
                    vector_t c[ROWS][VECTORS];
                    EACH_SUM(ROWS) c[i][j] = 0;
                    ROLLED for (const float *end = a + {{ depth }}; a != end; a++, b += VECTORS{{ each_step }})
                        {{ multiply("ROWS", "a[i * (sizeof(*%s) / sizeof(float))]" % a, "b[j]") }}
                    EACH_SUM(ROWS) {
                        const int n = {{ columns }} % (VECTORS * WIDTH) ? min(n0 + j * WIDTH, {{ columns }} - WIDTH) : n0 + j * WIDTH;
                        {{ caller() | trim }}
                    }
                }
{%- endmacro %}
