{% if not floating %}
// Division by 0 gives 0, and the lowest integer over -1 wraps. On a CPU, both would otherwise kill the process.
INLINE {{ T }} truncated_divide_{{ T }}({{ T }} a, {{ T }} b) {
    const {{ T }} zero = 0, one = 1;
{% if S.startswith("u") %}
    return b == zero ? zero : a / (b == zero ? one : b);
{% else %}
    return b == zero ? zero : b == -one ? -a : a / (b == zero || b == -one ? one : b);
{% endif %}
}

INLINE {{ T }} truncated_modulo_{{ T }}({{ T }} a, {{ T }} b) {
    return b == ({{ T }})0 ? b : a - truncated_divide_{{ T }}(a, b) * b;
}

INLINE {{ T }} floor_divide_{{ T }}({{ T }} a, {{ T }} b) {
    const {{ T }} zero = 0, one = 1, quotient = truncated_divide_{{ T }}(a, b);
    return b != zero && quotient * b != a && (a < zero) != (b < zero) ? quotient - one : quotient;
}

INLINE {{ T }} floor_modulo_{{ T }}({{ T }} a, {{ T }} b) {
    return b == ({{ T }})0 ? b : a - floor_divide_{{ T }}(a, b) * b;
}
{% endif %}
