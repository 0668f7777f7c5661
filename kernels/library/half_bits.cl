{% if floating %}
INLINE float half_from_bits(ushort bits) { return vload_half(0, (private const half *)&bits); }
{% else %}
INLINE ushort half_to_bits(float x) {
    ushort bits;
    vstore_half(x, 0, (private half *)&bits);
    return bits;
}
{% endif %}
