{% if cpu and S == "float" %}
{% from "library/exponential.cl" import split_exponential %}
// tanh(a) = expm1(2a) / (expm1(2a) + 2).
INLINE {{ T }} tanh_{{ T }}({{ T }} x) {
    const {{ T }} twice = 2.0f * (fabs(x) > 10.0f ? 10.0f : fabs(x));
{{ split_exponential("twice", n) }}
    const {{ T }} scale = as_{{ T }}((power + 127) << 23), grown = (scale - 1.0f) + scale * rest;
    return copysign(grown / (grown + 2.0f), x);
}
{% else %}
INLINE {{ T }} tanh_{{ T }}({{ T }} x) { return tanh(x); }
{% endif %}
