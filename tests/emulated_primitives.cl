// kernels/primitives.cl in plain OpenCL C, so that a CPU can check the tiling and edges of tensor-core kernels.
// Lanes exchange fragments through local memory, between barriers, so a whole group must call each together.
#define DECLARE_LOCAL(bytes) LOCAL(uint4, chunks, (bytes) / 16); LOCAL(uint, exchanged, THREADS * 6); \
    local uchar *memory = (local uchar *)chunks; local uint (*exchange)[6] = (local uint (*)[6])exchanged; \
    const uint shared = 0; \
    for (uint at = get_local_id(0); at < (bytes); at += THREADS) memory[at] = 0xFF; /* NaN */ \
    barrier(CLK_LOCAL_MEM_FENCE)
#define APART static __attribute__((noinline))
#define LANE (get_local_id(0) % 32)
#define WARP_OF(exchange) (exchange + get_local_id(0) / 32 * 32)

#define copy_async(to, from, inside, reused) *(local uint4 *)(memory + (to)) = (inside) ? *(global const uint4 *)(from) : (uint4)0
#define commit_copies()
#define wait_for_copies(pending)
#define load_word(to, address) to = *(local uint *)(memory + (address))
#define store_chunk(to, words) *(local uint4 *)(memory + (to)) = (words)

APART void share(local uint (*exchange)[6], const uint *words, int count) {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < count; i++) exchange[get_local_id(0)][i] = words[i];
    barrier(CLK_LOCAL_MEM_FENCE);
}

APART void read_matrices(local uchar *memory, local uint (*warp)[6], uint *to, int transposed) {
    for (int i = 0; i < 4; i++) {
        ushort pair[2];
        for (int j = 0; j < 2; j++) {
            const int row = LANE / 4, column = LANE % 4 * 2 + j;
            pair[j] = ((local ushort *)(memory + warp[i * 8 + (transposed ? column : row)][0]))[transposed ? row : column];
        }
        to[i] = pair[0] | (uint)pair[1] << 16;
    }
}
#define LDMATRIX(to, address, transposed) do { const uint own = (address); share(exchange, &own, 1); \
    read_matrices(memory, WARP_OF(exchange), to, transposed); } while (0)
#define load_matrices(to, address) LDMATRIX(to, address, 0)
#define load_matrices_transposed(to, address) LDMATRIX(to, address, 1)

// The sum of products of two words: each is two halves, or one float of which only TF32's bits count.
APART float dot_of_words(uint a, uint b, int halves) {
    if (!halves) return as_float(a & 0xFFFFE000u) * as_float(b & 0xFFFFE000u);
    const float2 products = vload_half2(0, (private half *)&a) * vload_half2(0, (private half *)&b);
    return products.x + products.y;
}

// A lane has sum i at row lane / 4 + i / 2 * 8 and column lane % 4 * 2 + i % 2.
APART void multiply_fragments(local uint (*warp)[6], float *sums, int halves) {
    for (int i = 0; i < 4; i++)
        for (int word = 0; word < 8; word++)
            sums[i] += dot_of_words(warp[LANE / 4 * 4 + word % 4][word / 4 * 2 + i / 2],
                                    warp[(LANE % 4 * 2 + i % 2) * 4 + word % 4][4 + word / 4], halves);
}
#define MMA(sums, a, b0, b1, halves) do { const uint own[] = {(a)[0], (a)[1], (a)[2], (a)[3], b0, b1}; \
    share(exchange, own, 6); multiply_fragments(WARP_OF(exchange), sums, halves); } while (0)
#define mma_half(sums, a, b0, b1) MMA(sums, a, b0, b1, 1)
#define mma_tf32(sums, a, b0, b1) MMA(sums, a, b0, b1, 0)

INLINE uint pack_halves(float low, float high) {
    uint packed;
    vstore_half2((float2)(low, high), 0, (private half *)&packed);
    return packed;
}

#define fast_exp2 exp2
#define from_lane_xor(to, value, mask) do { const uint own = as_uint(value); share(exchange, &own, 1); \
    to = as_float(exchange[get_local_id(0) ^ (mask)][0]); } while (0)
{% if wgmma_columns is defined and wgmma_columns %}

// The swizzle works on the address: bits from 7 on flip as many from 4 on as number the chunks of a row.
APART local uchar *swizzled(local uchar *memory, uint address, int span) { return memory + (address ^ (address >> 7) % (span / 16) << 4); }
#define swizzled_word(memory, start, row, word) *(local uint *)swizzled(memory, (start) + (row) * span + (word) * 4, span)

APART void multiply_block(local uchar *memory, local uint (*warp)[6], float *sums, uint a, uint b, int halves, int adds, int span) {
    for (int i = 0; i < {{ wgmma_columns // 2 }}; i++) {
        const int row = get_local_id(0) / 32 % 4 * 16 + LANE / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + LANE % 4 * 2 + i % 2;
        if (!adds) sums[i] = 0;
        for (int word = 0; word < 8; word++) {
            const uint left = halves ? swizzled_word(memory, a, row, word) : warp[LANE / 4 * 4 + word % 4][word / 4 * 2 + i / 2 % 2];
            sums[i] += dot_of_words(left, swizzled_word(memory, b, column, word), halves);
        }
    }
}
#define wgmma_half(sums, a, b, adds) multiply_block(memory, exchange, sums, a, b, 1, adds, SPAN)
#define wgmma_tf32(sums, a, b, adds) do { share(exchange, a, 4); \
    multiply_block(memory, WARP_OF(exchange), sums, 0, b, 0, adds, SPAN); } while (0)
{% if transposed_columns is defined %}

APART void multiply_transposed(local uchar *memory, local uint (*warp)[6], float *sums, uint b, uint block, int span) {
    for (int i = 0; i < {{ transposed_columns // 2 }}; i++) {
        const int byte = (i / 4 * 8 + LANE % 4 * 2 + i % 2) * 2, start = b + byte / span * block + byte % span;
        for (int word = 0; word < 8; word++) {
            ushort pair[2];
            for (int j = 0; j < 2; j++) pair[j] = *(local ushort *)swizzled(memory, start + (2 * word + j) * span, span);
            sums[i] += dot_of_words(warp[LANE / 4 * 4 + word % 4][word / 4 * 2 + i / 2 % 2], pair[0] | (uint)pair[1] << 16, 1);
        }
    }
}
#define wgmma_half_transposed(sums, a, b, block) do { share(exchange, a, 4); \
    multiply_transposed(memory, WARP_OF(exchange), sums, b, block, SPAN); } while (0)
#define pin_transposed_sums(sums)
{% endif %}
#define show_copies_to_wgmma()
#define begin_wgmma()
#define commit_wgmma()
#define wait_for_wgmma(pending)
#define pin_sums(sums)
#define pin_fragment(a)
{% endif %}
