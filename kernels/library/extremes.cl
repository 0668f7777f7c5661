{% if floating %}
{% for name, relation in (("maximum", "<"), ("minimum", ">")) %}
INLINE {{ T }} {{ name }}_{{ T }}({{ T }} a, {{ T }} b) {
{% if ptx and S == "float" %}
{% for i in range(width) %}
{% set lane = ".s%x" % i if width > 1 else "" %}
    { float x; asm("{{ name[:3] }}.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a{{ lane }}), "f"(b{{ lane }})); a{{ lane }} = x; }
{% endfor %}
    return a;
{% else %}
    return (a {{ relation }} b) | (b != b) ? b : a;
{% endif %}
}
{% endfor %}
{% endif %}
