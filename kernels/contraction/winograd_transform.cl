{# y = T x T', for one vector of a tile's channels, with T written into the source. `load` gives x[i][j], and the
   caller's text takes each y[i][j], as line[j]. #}
{% macro combination(row, term) %}
{% for factor in row %}{% if factor %} {{ "-" if factor < 0 else "+" }} {{ "%rf * " % (factor | abs) if factor | abs != 1 }}{{ term % loop.index0 }}{% endif %}{% endfor %}
{% endmacro %}
{% macro transform(matrix, load, outer_loop) %}
enum { TO = {{ matrix | length }}, FROM = {{ matrix[0] | length }} };
        vector_t halfway[TO][FROM];
        UNROLL for (int j = 0; j < FROM; j++) {
            vector_t column[FROM];
            UNROLL for (int i = 0; i < FROM; i++) column[i] = {{ load }};
{% for row in matrix %}
            halfway[{{ loop.index0 }}][j] ={{ combination(row, "column[%d]") }};
{% endfor %}
        }
        {{ outer_loop }} for (int i = 0; i < TO; i++) {
            vector_t line[TO];
{% for row in matrix %}
            line[{{ loop.index0 }}] ={{ combination(row, "halfway[i][%d]") }};
{% endfor %}
            UNROLL for (int j = 0; j < TO; j++) {{ caller() | trim }}
        }
{%- endmacro %}
