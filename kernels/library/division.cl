// a / b, correctly rounded. OpenCL allows an error of 2.5 ulp, which would round halves the wrong way.
INLINE {{ T }} divide_exactly{{ n }}({{ T }} a, {{ T }} b) {
{% if ptx and width == 1 %}
    float quotient;
    asm("div.rn.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
    return quotient;
{% else %}
    const {{ T }} inverse = 1 / b, guess = a * inverse, better = fma(fma(-guess, b, a), inverse, guess);
    return isnan(better) ? a / b : better;
{% endif %}
}
