// x to the nearest TF32. An infinity gives the largest finite one, so that the remainder is no NaN.
INLINE {{ T }} to_tf32{{ n }}({{ T }} x) {
    return as_{{ T }}((as_uint{{ n }}(fmin(fmax(x, -0x1.ffcp127f), 0x1.ffcp127f)) + 0x1000u) & 0xFFFFE000u);
}
