{# What a CPU's exp, erf and tanh share. They are inlined, where the runtimes' own are calls, or even scalar. #}
{# Declares `power` and `rest`, such that exp(x) = 2^power (1 + rest), for |x| below 2^21. #}
{% macro split_exponential(x, n) %}
    const float{{ n }} shifted = {{ x }} * M_LOG2E_F + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    const int{{ n }} power = as_int{{ n }}(shifted) - 0x4b400000;
    const float{{ n }} r = {{ x }} - whole * 0x1.62e4p-1f - whole * 0x1.7f7d1cp-20f;
    const float{{ n }} rest = r + r * r * {{ polynomial("r", 0.49999994, 0.166665211, 0.041668389, 0.00836874079, 0.00138145755) }};
{%- endmacro %}

{# Estrin's scheme, whose steps wait less for each other than Horner's. The coefficients are minimax fits. #}
{% macro polynomial(x) %}
{% if varargs | length == 1 %}{{ varargs[0] }}f{% else %}
{% set half = 4 if varargs | length > 4 else 2 if varargs | length > 2 else 1 %}
{% set power = {1: x, 2: "(%s * %s)" % (x, x), 4: "(%s * %s * (%s * %s))" % (x, x, x, x)}[half] %}
({{ polynomial(x, *varargs[:half]) }} + {{ polynomial(x, *varargs[half:]) }} * {{ power }}){% endif %}
{% endmacro %}
