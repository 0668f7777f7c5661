// The tensor cores' loader for packed weights. It unpacks in registers, and stores what a copy would have brought.
// All of a step's reads come before its first store, so that they are in flight together.
{% if split %}
#define PUT_B(to, x) { \
    const float4 high = (float4)(to_tf32(x.s0), to_tf32(x.s1), to_tf32(x.s2), to_tf32(x.s3)); \
    const uint4 high_words = as_uint4(high), low_words = as_uint4(x - high); \
    store_chunk(to, high_words); \
    store_chunk(to + TILE_N * 128, low_words); }
{% else %}
#define PUT_B(to, x) { \
    const uint4 words = (uint4)(pack_halves(x.s0, x.s1), pack_halves(x.s2, x.s3), pack_halves(x.s4, x.s5), pack_halves(x.s6, x.s7)); \
    store_chunk(to, words); }
{% endif %}
#define EACH_B_ROW UNROLL for (int row = 0; row < TILE_N; row += ROWS_AT_ONCE) \
    if (TILE_N % ROWS_AT_ONCE == 0 || row + item / 8 < TILE_N)
#define B_ROW(at) (N % TILE_N ? min(at.n + column_of(row + item / 8), N - 1) : at.n + column_of(row + item / 8))
#define UNPACK_B(at) { \
    float{{ 4 if split else 8 }} values[(TILE_N + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE]; \
    EACH_B_ROW values[row / ROWS_AT_ONCE] = wanted ? load_b(at.batch, B_ROW(at), k) : 0; \
    EACH_B_ROW PUT_B(to + (TILE_M + row) * 128, values[row / ROWS_AT_ONCE]) }
