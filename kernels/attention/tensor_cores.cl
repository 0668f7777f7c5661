// Each warp owns 16 queries, and meets the keys KEYS at a time while the next ones arrive. Scores stay in the
// registers that the first product left them in, and feed the second from there. The softmax is online: when a
// row's largest score grows, what it has summed so far is scaled down.
{% include "primitives.cl" %}

#define QUERIES (THREADS / 2)
#define CHUNK (16 / ELEMENT_BYTES)
#define SLICES (PADDED_DEPTH / CHUNK / 2)            // of 32 bytes, in a query
#define STAGE_BYTES (KEYS * (K_PITCH + V_PITCH))
{% if wgmma_columns %}
// A block of `count` rows lies as runs of SPAN bytes: the first of every row, then the second.
#define RUN_AT(count, row, byte) ((byte) / SPAN * (count) * SPAN + (row) * SPAN)
#define PLACE(count, pitch, row, byte) (RUN_AT(count, row, byte) + ((byte) % SPAN ^ (row) * SPAN / 128 % (SPAN / 16) * 16))
{% else %}
#define PLACE(count, pitch, row, byte) ((row) * (pitch) + (byte))
{% endif %}

// Rows past the end are zeros, so that a weight of 0 never meets a stray NaN.
#define FETCH(name, pointer, to, pitch, first, count, rows, columns, padded) \
    UNROLL for (uint at = 0; at < (count) * (padded) / CHUNK; at += THREADS) { \
        const uint place = (at + item) / ((padded) / CHUNK), k = (at + item) % ((padded) / CHUNK) * CHUNK; \
        const int row = (first) + place, wanted = row < (rows) & k < (columns) & inside_##name(batch, row, k); \
        if ((count) * (padded) / CHUNK % THREADS == 0 || place < (count)) \
            copy_async((to) + PLACE(count, pitch, place, k * ELEMENT_BYTES), pointer + address_##name(batch, row, k), wanted, 0); \
    }
#define STAGE_OF(first) (shared + (uint)(first) / KEYS % STAGES * STAGE_BYTES)
#define FETCH_KEYS(first) { \
    if ((first) < LENGTH) { \
        FETCH(k, K, STAGE_OF(first), K_PITCH, first, KEYS, LENGTH, DEPTH, PADDED_DEPTH) \
        FETCH(v, V, STAGE_OF(first) + KEYS * K_PITCH, V_PITCH, first, KEYS, LENGTH, WIDTH, PADDED_WIDTH) \
    } \
    commit_copies(); }
// Blocks of 16 keys, but for those past the end.
#define EACH_BLOCK UNROLL for (int j = 0; j < KEYS / 16; j++) if (whole || j == 0 || first + j * 16 < LENGTH)
#define OVER_ROW(combine, x) UNROLL for (int apart = 1; apart <= 2; apart *= 2) { \
    float other; from_lane_xor(other, x, apart); x = combine; }
{% if split %}
// Float32 as three TF32 products. The tensor cores drop an operand's low bits, which come back as a remainder.
INLINE uint low_part(uint x) { return as_uint(as_float(x) - as_float(x & 0xFFFFE000u)); }
#define MULTIPLY(sums, a, b0, b1) { \
    const uint low_a[] = {low_part((a)[0]), low_part((a)[1]), low_part((a)[2]), low_part((a)[3])}; \
    mma_tf32(sums, low_a, b0, b1); mma_tf32(sums, a, low_part(b0), low_part(b1)); mma_tf32(sums, a, b0, b1); }
{% else %}
#define MULTIPLY mma_half
{% endif %}

KERNEL {
    BIND_POINTERS;
    DECLARE_LOCAL(STAGES * STAGE_BYTES + QUERIES * K_PITCH);
    const uint queries = shared + STAGES * STAGE_BYTES;
    const uint item = get_local_id(0), lane = item % 32, down = (M + QUERIES - 1) / QUERIES;
    const int batch = get_group_id(0) / down, first_query = get_group_id(0) % down * QUERIES;
    const int m = first_query + item / 32 * 16 + lane / 4;  // a lane has this row and the one 8 below

    FETCH(q, Q, queries, K_PITCH, first_query, QUERIES, M, DEPTH, PADDED_DEPTH)
    _Pragma("unroll 1") for (int first = 0; first < (STAGES - 1) * KEYS; first += KEYS) FETCH_KEYS(first);
    float sums[PADDED_WIDTH / 2] = {0}, largest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {0, 0};

    _Pragma("unroll 1") for (int first = 0; first < LENGTH; first += KEYS) {
        const uint keys = STAGE_OF(first), values = keys + KEYS * K_PITCH;
        wait_for_copies(STAGES - 2);
{% if wgmma_columns %}
        show_copies_to_wgmma();
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[KEYS / 2] = {0};
        uint packed[KEYS / 16][4] = {0};
        pin_sums(scores);
        begin_wgmma();
        UNROLL for (int byte = 0; byte < SLICES * 32; byte += 32) {
            const uint q = queries + RUN_AT(QUERIES, item / 128 * 64, byte) + byte % SPAN, k = keys + RUN_AT(KEYS, 0, byte) + byte % SPAN;
            if (byte == 0) wgmma_half(scores, q, k, 0);
            else wgmma_half(scores, q, k, 1);
        }
        commit_wgmma();
        FETCH_KEYS(first + (STAGES - 1) * KEYS);
        wait_for_wgmma(0);
        pin_sums(scores);
{% else %}
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH_KEYS(first + (STAGES - 1) * KEYS);
        float scores[KEYS / 2] = {0};
{% endif %}

        // Written twice, so that whole tiles have no branch or bound to hold their instructions apart.
        if ({{ "first_query + item / 32 * 16 >= M" if ptx else 0 }}) {}  // this warp has no queries
{% for whole in (1, 0) %}
        {{ "else if (first + KEYS <= LENGTH)" if whole else "else" }} {
            const int whole = {{ whole }};
            float top[2] = {largest[0], largest[1]};
{% if not wgmma_columns %}
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                uint q[4], b[4];
                load_matrices(q, queries + (item / 32 * 16 + lane % 16) * K_PITCH + slice * 32 + lane / 16 * 16);
                EACH_BLOCK {
                    load_matrices(b, keys + (j * 16 + lane % 8 + lane / 16 * 8) * K_PITCH + slice * 32 + lane / 8 % 2 * 16);
                    MULTIPLY(scores + j * 8, q, b[0], b[1]);
                    MULTIPLY(scores + j * 8 + 4, q, b[2], b[3]);
                }
            }
{% endif %}
            EACH_BLOCK UNROLL for (int i = 0; i < 8; i++) {
                const int h = i / 2 % 2, n = first + j * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
                const float x = score(batch, min(m + h * 8, M - 1), whole ? n : min(n, LENGTH - 1), scores[j * 8 + i]);
                top[h] = fmax(top[h], scores[j * 8 + i] = whole || n < LENGTH ? x : -INFINITY);
            }
            UNROLL for (int h = 0; h < 2; h++) {
                OVER_ROW(fmax(top[h], other), top[h]);
                const float shrink = fast_exp2((largest[h] - top[h]) * M_LOG2E_F);
                largest[h] = top[h], total[h] *= shrink;
                UNROLL for (int i = 0; i < PADDED_WIDTH / 4; i++) sums[i / 2 * 4 + h * 2 + i % 2] *= shrink;
            }
            EACH_BLOCK {
                float *weights = scores + j * 8;
                UNROLL for (int i = 0; i < 8; i++) total[i / 2 % 2] += weights[i] = fast_exp2((weights[i] - top[i / 2 % 2]) * M_LOG2E_F);
{% if split %}
                // A lane has the weights of keys 2q and 2q + 1, where mma wants q and q + 4, so values are dealt likewise.
                UNROLL for (int e = 0; e < PADDED_WIDTH / 8; e++) {
                    float part[4] = {0};  // tensor cores truncate as they sum
                    UNROLL for (int i = 0; i < 8; i += 4) {
                        const uint a[] = {as_uint(weights[i]), as_uint(weights[i + 2]), as_uint(weights[i + 1]), as_uint(weights[i + 3])};
                        const uint at = values + (j * 16 + i * 2 + lane % 4 * 2) * V_PITCH + (e * 8 + lane / 4) * 4;
                        uint b0, b1;
                        load_word(b0, at);
                        load_word(b1, at + V_PITCH);
                        MULTIPLY(part, a, b0, b1);
                    }
                    UNROLL for (int i = 0; i < 4; i++) sums[e * 4 + i] += part[i];
                }
{% elif wgmma_columns %}
                UNROLL for (int i = 0; i < 4; i++) packed[j][i] = pack_halves(weights[2 * i], weights[2 * i + 1]);
{% else %}
                uint a[4], b[4];
                UNROLL for (int i = 0; i < 4; i++) a[i] = pack_halves(weights[2 * i], weights[2 * i + 1]);
                UNROLL for (int e = 0; e < PADDED_WIDTH / 16; e++) {
                    load_matrices_transposed(b, values + (j * 16 + lane % 16) * V_PITCH + e * 32 + lane / 16 * 16);
                    MULTIPLY(sums + e * 8, a, b[0], b[1]);
                    MULTIPLY(sums + e * 8 + 4, a, b[2], b[3]);
                }
{% endif %}
            }
        }
{% endfor %}
{% if wgmma_columns %}
        UNROLL for (int j = 0; j < KEYS / 16; j++) pin_fragment(packed[j]);
        pin_transposed_sums(sums);
        begin_wgmma();
        UNROLL for (int j = 0; j < KEYS / 16; j++) wgmma_half_transposed(sums, packed[j], values + j * 16 * SPAN, KEYS * SPAN);
        commit_wgmma();
        wait_for_wgmma(0);
        pin_transposed_sums(sums);
{% endif %}
    }

    UNROLL for (int h = 0; h < 2; h++) OVER_ROW(total[h] + other, total[h]);
    // Neighbouring lanes trade halves of two blocks of eight columns, so that every store fills whole sectors.
    UNROLL for (int h = 0; h < 2; h++) UNROLL for (int e = 0; e < (WIDTH + 15) / 16; e++) {
        const int at = e * 8 + h * 2;
        const float2 left = (float2)(sums[at], sums[at + 1]), right = (float2)(sums[at + 4], sums[at + 5]);
        const int odd = lane % 2, n = e * 16 + odd * 8 + lane % 4 / 2 * 4;
        float x, y;
        from_lane_xor(x, odd ? left.x : right.x, 1);
        from_lane_xor(y, odd ? left.y : right.y, 1);
        const float4 sum = odd ? (float4)(x, y, right) : (float4)(left, x, y);
        const float4 mean = ZERO_IF_EMPTY && !(total[h] > 0) ? (float4)0 : sum * (1 / total[h]);
        if (m + h * 8 < M && n < WIDTH) store4(batch, m + h * 8, n, epilogue4(batch, m + h * 8, n, mean));
    }
}
