// The nearest value of a 16-bit type, held as a float.
INLINE {{ T }} round_to_float16_{{ T }}({{ T }} x) {
    ushort{{ n }} bits;
    vstore_half{{ n }}(x, 0, (private half *)&bits);
    return vload_half{{ n }}(0, (private const half *)&bits);
}

INLINE {{ T }} round_to_bfloat16_{{ T }}({{ T }} x) {
    const uint{{ n }} bits = as_uint{{ n }}(x);
    return as_{{ T }}((isnan(x) ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}
