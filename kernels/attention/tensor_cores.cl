// Each warp owns 16 queries, and meets the keys KEYS at a time while the next ones arrive. Scores stay in the
// registers that the first product left them in, and feed the second from there. The softmax is online: when a
// row's largest score grows, what it has summed so far is scaled down.
{% include "primitives.cl" %}

#define QUERIES (THREADS / 2)
#define CHUNK (16 / ELEMENT_BYTES)
#define SLICES (PADDED_DEPTH / CHUNK / 2)            // of 32 bytes, in a query
#define K_PITCH (PADDED_DEPTH * ELEMENT_BYTES + 16)  // an odd number of chunks keeps reads free of bank conflicts
#define V_PITCH (PADDED_WIDTH * ELEMENT_BYTES + 16)
#define STAGE_BYTES (KEYS * (K_PITCH + V_PITCH))

// Rows past the end are zeros, so that a weight of 0 never meets a stray NaN.
#define FETCH(name, pointer, to, pitch, first, count, rows, columns, padded) \
    UNROLL for (uint at = 0; at < (count) * (padded) / CHUNK; at += THREADS) { \
        const uint place = (at + item) / ((padded) / CHUNK), k = (at + item) % ((padded) / CHUNK) * CHUNK; \
        const int row = (first) + place, wanted = row < (rows) & k < (columns) & inside_##name(batch, row, k); \
        if ((count) * (padded) / CHUNK % THREADS == 0 || place < (count)) \
            copy_async((to) + place * (pitch) + k * ELEMENT_BYTES, pointer + address_##name(batch, row, k), wanted, 0); \
    }
#define FETCH_KEYS(first, side) { \
    FETCH(k, K, shared + (side) * STAGE_BYTES, K_PITCH, first, KEYS, LENGTH, DEPTH, PADDED_DEPTH) \
    FETCH(v, V, shared + (side) * STAGE_BYTES + KEYS * K_PITCH, V_PITCH, first, KEYS, LENGTH, WIDTH, PADDED_WIDTH) \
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
    DECLARE_LOCAL(2 * STAGE_BYTES + QUERIES * K_PITCH);
    const uint item = get_local_id(0), lane = item % 32, down = (M + QUERIES - 1) / QUERIES;
    const int batch = get_group_id(0) / down, first_query = get_group_id(0) % down * QUERIES;
    const int m = first_query + item / 32 * 16 + lane / 4;  // a lane has this row and the one 8 below

    FETCH(q, Q, shared + 2 * STAGE_BYTES, K_PITCH, first_query, QUERIES, M, DEPTH, PADDED_DEPTH)
    FETCH_KEYS(0, 0);
    float sums[PADDED_WIDTH / 2] = {0}, largest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {0, 0};

    _Pragma("unroll 1") for (int first = 0, side = 0; first < LENGTH; first += KEYS, side ^= 1) {
        wait_for_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + KEYS < LENGTH) FETCH_KEYS(first + KEYS, side ^ 1);
{% if ptx %}
        if (first_query + item / 32 * 16 >= M) continue;  // this warp only helps to fetch
{% endif %}
        const uint keys = shared + side * STAGE_BYTES, values = keys + KEYS * K_PITCH;

        // Written twice, so that whole tiles have no branch or bound to hold their instructions apart.
{% for whole in (1, 0) %}
        {{ "if (first + KEYS <= LENGTH)" if whole else "else" }} {
            const int whole = {{ whole }};
            float scores[KEYS / 16][8] = {0}, top[2] = {largest[0], largest[1]};
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                uint q[4], b[4];
                load_matrices(q, shared + 2 * STAGE_BYTES + (item / 32 * 16 + lane % 16) * K_PITCH + slice * 32 + lane / 16 * 16);
                EACH_BLOCK {
                    load_matrices(b, keys + (j * 16 + lane % 8 + lane / 16 * 8) * K_PITCH + slice * 32 + lane / 8 % 2 * 16);
                    MULTIPLY(scores[j], q, b[0], b[1]);
                    MULTIPLY(scores[j] + 4, q, b[2], b[3]);
                }
            }
            EACH_BLOCK UNROLL for (int i = 0; i < 8; i++) {
                const int h = i / 2 % 2, n = first + j * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
                const float x = score(batch, min(m + h * 8, M - 1), whole ? n : min(n, LENGTH - 1), scores[j][i]);
                scores[j][i] = whole || n < LENGTH ? x : -INFINITY;
                top[h] = fmax(top[h], scores[j][i]);
            }
            UNROLL for (int h = 0; h < 2; h++) {
                OVER_ROW(fmax(top[h], other), top[h]);
                const float shrink = fast_exp2((largest[h] - top[h]) * M_LOG2E_F);
                largest[h] = top[h], total[h] *= shrink;
                UNROLL for (int i = 0; i < PADDED_WIDTH / 4; i++) sums[i / 2 * 4 + h * 2 + i % 2] *= shrink;
            }
            EACH_BLOCK {
                float *weights = scores[j];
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
    }

    UNROLL for (int h = 0; h < 2; h++) OVER_ROW(total[h] + other, total[h]);
    UNROLL for (int h = 0; h < 2; h++) if (m + h * 8 < M) UNROLL for (int e = 0; e < WIDTH / 8; e++) {
        const int n = e * 8 + lane % 4 * 2;
        const float2 mean = (float2)(sums[e * 4 + h * 2], sums[e * 4 + h * 2 + 1]) * (1 / total[h]);
        store2(batch, m + h * 8, n, epilogue2(batch, m + h * 8, n, ZERO_IF_EMPTY && !(total[h] > 0) ? (float2)0 : mean));
    }
}
