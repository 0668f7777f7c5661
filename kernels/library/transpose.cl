// Transposes a square of vectors in registers. Each round moves one bit of a lane's number into the vector's.
INLINE void transpose_{{ T }}({{ T }} *x) {
    UNROLL for (int round = 1; round < {{ width }}; round *= 2) {
        {{ T }} next[{{ width }}];
        UNROLL for (int i = 0; i < {{ width // 2 }}; i++) {
            next[i] = ({{ T }})(x[2 * i].even, x[2 * i + 1].even);
            next[i + {{ width // 2 }}] = ({{ T }})(x[2 * i].odd, x[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < {{ width }}; i++) x[i] = next[i];
    }
}
