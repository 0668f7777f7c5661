{# Adds one row of their windows to a strip's `totals`. `load` is a format that gives the input at a column. #}
{% macro add_window_row(columns, weighted, load) %}
{% for column, uses in columns %}
            const vector_t value{{ column }} = {{ load % column }};
{% for i, tap in uses %}
            totals[{{ i }}] = {{ "totals[%d] + value%d * weight(row, %d, c)" % (i, column, tap) if weighted else "combine(totals[%d], value%d)" % (i, column) }};
{% endfor %}
{% endfor %}
{% endmacro %}
