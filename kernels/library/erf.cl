{% if cpu and S == "float" %}
{% from "library/exponential.cl" import polynomial, split_exponential %}
// erf(a) = -expm1(log(erfc(a))), where that logarithm is nearly a polynomial.
INLINE {{ T }} erf_{{ T }}({{ T }} x) {
    const {{ T }} a = fabs(x) > 4.0f ? 4.0f : fabs(x);
    const {{ T }} logarithm = a * {{ polynomial("a", -1.12837923, -0.636614978, -0.102831326, 0.0193879884, -0.000323291664, -0.00114941713, 0.000338621758, -3.40687111e-05) }};
{{ split_exponential("logarithm", n) }}
    const {{ T }} scale = as_{{ T }}((power + 127) << 23);
    return copysign((1.0f - scale) - scale * rest, x);
}
{% elif ptx and half and S == "float" %}
// tanh of a fitted polynomial, in six instructions. Its error is about half precision's own rounding.
INLINE {{ T }} erf_{{ T }}({{ T }} x) {
    const {{ T }} square = fmin(x * x, 16.0f);
    x *= (-0.00178647953f * square + 0.104081198f) * square + 1.12814338f;
{% for i in range(width) %}
{% set lane = ".s%x" % i if width > 1 else "" %}
    { float y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x{{ lane }})); x{{ lane }} = y; }
{% endfor %}
    return x;
}
{% else %}
INLINE {{ T }} erf_{{ T }}({{ T }} x) { return erf(x); }
{% endif %}
