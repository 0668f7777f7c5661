// Each warp owns 16 queries, and meets the keys KEYS at a time while the next ones arrive. Scores stay in the
// registers that the first product left them in, and feed the second from there. The softmax is online: when a
// row's largest score grows, what it has summed so far is scaled down.
{% include "primitives.cl" %}

#define QUERIES (THREADS / 2)
#define K_PITCH (PADDED_DEPTH * 2 + 16)  // an odd number of chunks keeps ldmatrix free of bank conflicts
#define V_PITCH (PADDED_WIDTH * 2 + 16)
#define STAGE_BYTES (KEYS * (K_PITCH + V_PITCH))

// Rows past the end are zeros, so that a weight of 0 never meets a stray NaN.
#define FETCH(name, pointer, to, pitch, first, count, rows, columns, padded) \
    UNROLL for (uint at = 0; at < (count) * (padded) / 8; at += THREADS) { \
        const uint place = (at + item) / ((padded) / 8), k = (at + item) % ((padded) / 8) * 8; \
        const int row = min((first) + (int)place, (rows) - 1), wanted = (first) + place < (rows) && k < (columns); \
        if ((count) * (padded) / 8 % THREADS == 0 || place < (count)) \
            copy_async((to) + place * (pitch) + k * 2, pointer + address_##name(batch, row, k), wanted & inside_##name(batch, row, k)); \
    }
#define FETCH_KEYS(first, side) { \
    FETCH(k, K, shared + (side) * STAGE_BYTES, K_PITCH, first, KEYS, LENGTH, DEPTH, PADDED_DEPTH) \
    FETCH(v, V, shared + (side) * STAGE_BYTES + KEYS * K_PITCH, V_PITCH, first, KEYS, LENGTH, WIDTH, PADDED_WIDTH) \
    commit_copies(); }
// Blocks of 16 keys, but for those past the end.
#define EACH_BLOCK UNROLL for (int j = 0; j < KEYS / 16; j++) if (j == 0 || first + j * 16 < LENGTH)
#define OVER_ROW(combine, x) UNROLL for (int apart = 1; apart <= 2; apart *= 2) { \
    float other; from_lane_xor(other, x, apart); x = combine; }

KERNEL {
    BIND_POINTERS;
    DECLARE_LOCAL(2 * STAGE_BYTES + QUERIES * K_PITCH);
    const uint item = get_local_id(0), lane = item % 32, down = (M + QUERIES - 1) / QUERIES;
    const int batch = get_group_id(0) / down, first_query = get_group_id(0) % down * QUERIES;
    const int m = first_query + item / 32 * 16 + lane / 4;  // a lane has this row and the one 8 below

    FETCH(q, Q, shared + 2 * STAGE_BYTES, K_PITCH, first_query, QUERIES, M, DEPTH, PADDED_DEPTH)
    FETCH_KEYS(0, 0);
    uint q[PADDED_DEPTH / 16][4];
    float sums[PADDED_WIDTH / 2] = {0}, largest[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {0, 0};

    for (int first = 0, side = 0; first < LENGTH; first += KEYS, side ^= 1) {
        wait_for_copies(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + KEYS < LENGTH) FETCH_KEYS(first + KEYS, side ^ 1);
{% if ptx %}
        if (first_query + item / 32 * 16 >= M) continue;  // this warp only helps to fetch
{% endif %}
        if (first == 0) UNROLL for (int d = 0; d < PADDED_DEPTH / 16; d++)
            load_matrices(q[d], shared + 2 * STAGE_BYTES + (item / 32 * 16 + lane % 16) * K_PITCH + d * 32 + lane / 16 * 16);
        const uint keys = shared + side * STAGE_BYTES, values = keys + KEYS * K_PITCH;

        float scores[KEYS / 16][8], top[2] = {largest[0], largest[1]};
        EACH_BLOCK {
            UNROLL for (int i = 0; i < 8; i++) scores[j][i] = 0;
            UNROLL for (int d = 0; d < PADDED_DEPTH / 16; d++) {
                uint b[4];
                load_matrices(b, keys + (j * 16 + lane % 8 + lane / 16 * 8) * K_PITCH + d * 32 + lane / 8 % 2 * 16);
                mma_half(scores[j], q[d], b[0], b[1]);
                mma_half(scores[j] + 4, q[d], b[2], b[3]);
            }
            UNROLL for (int i = 0; i < 8; i++) {
                const int h = i / 2 % 2, n = first + j * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
                const float x = score(batch, min(m + h * 8, M - 1), min(n, LENGTH - 1), scores[j][i]);
                scores[j][i] = n < LENGTH ? x : -INFINITY;
                top[h] = fmax(top[h], scores[j][i]);
            }
        }
        UNROLL for (int h = 0; h < 2; h++) {
            OVER_ROW(fmax(top[h], other), top[h]);
            const float shrink = fast_exp2((largest[h] - top[h]) * M_LOG2E_F);
            largest[h] = top[h], total[h] *= shrink;
            UNROLL for (int i = 0; i < PADDED_WIDTH / 4; i++) sums[i / 2 * 4 + h * 2 + i % 2] *= shrink;
        }
        EACH_BLOCK {
            uint weights[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const float low = fast_exp2((scores[j][2 * i] - top[i % 2]) * M_LOG2E_F);
                const float high = fast_exp2((scores[j][2 * i + 1] - top[i % 2]) * M_LOG2E_F);
                weights[i] = pack_halves(low, high), total[i % 2] += low + high;
            }
            UNROLL for (int e = 0; e < PADDED_WIDTH / 16; e++) {
                uint b[4];
                load_matrices_transposed(b, values + (j * 16 + lane % 16) * V_PITCH + e * 32 + lane / 16 * 16);
                mma_half(sums + e * 8, weights, b[0], b[1]);
                mma_half(sums + e * 8 + 4, weights, b[2], b[3]);
            }
        }
    }

    UNROLL for (int h = 0; h < 2; h++) OVER_ROW(total[h] + other, total[h]);
    UNROLL for (int h = 0; h < 2; h++) if (m + h * 8 < M) UNROLL for (int e = 0; e < WIDTH / 8; e++) {
        const int n = e * 8 + lane % 4 * 2;
        const float2 mean = (float2)(sums[e * 4 + h * 2], sums[e * 4 + h * 2 + 1]) * (1 / total[h]);
        store2(batch, m + h * 8, n, epilogue2(batch, m + h * 8, n, ZERO_IF_EMPTY && !(total[h] > 0) ? (float2)0 : mean));
    }
}
