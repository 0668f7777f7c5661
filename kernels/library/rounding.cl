#define round_to_half(x) through_half((float)(x))
INLINE float through_half(float x) {
    ushort bits;
    vstore_half(x, 0, (private half *)&bits);
    return vload_half(0, (private const half *)&bits);
}
