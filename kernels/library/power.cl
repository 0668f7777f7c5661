// By squaring, and wrapping on overflow. A negative exponent gives the fraction rounded towards zero.
INLINE long integer_power(long base, long exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    ulong result = 1;
    for (ulong square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return result;
}
