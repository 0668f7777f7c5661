{% if cpu and S == "float" %}
{% from "library/exponential.cl" import split_exponential %}
INLINE {{ T }} exp_{{ T }}({{ T }} x) {
    const int{{ n }} vanishes = x < -104.0f;  // stepped around, since an underflow is slow on Intel's cores
    const {{ T }} bounded = vanishes ? 0.0f : x > 89.0f ? 89.0f : x;
{{ split_exponential("bounded", n) }}
    const int{{ n }} part = power >> 1;  // two factors reach both denormals and infinity
    const {{ T }} first = as_{{ T }}((part + 127) << 23), second = as_{{ T }}((power - part + 127) << 23);
    return vanishes ? 0.0f : (first + first * rest) * second;
}
{% else %}
INLINE {{ T }} exp_{{ T }}({{ T }} x) { return exp(x); }
{% endif %}
