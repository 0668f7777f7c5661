// A group computes TILE_M x TILE_N of the result, and each work item ITEM_M x ITEM_N of that, in blocks of 4 x 4
// spread so that neighbours read neighbouring vectors. One slice of K is fetched while the last is multiplied.
#define ACROSS (TILE_N / ITEM_N)
#define DOWN (TILE_M / ITEM_M)
#define THREADS (ACROSS * DOWN)
#define A_LOADS ((TILE_M * TILE_K / 4 + THREADS - 1) / THREADS)
#define B_LOADS ((TILE_N * TILE_K / 4 + THREADS - 1) / THREADS)
#define EACH_A UNROLL for (int i = 0, at = item; i < A_LOADS; i++, at += THREADS) \
    if (A_LOADS * THREADS == TILE_M * TILE_K / 4 || at < TILE_M * TILE_K / 4)
#define EACH_B UNROLL for (int i = 0, at = item; i < B_LOADS; i++, at += THREADS) \
    if (B_LOADS * THREADS == TILE_N * TILE_K / 4 || at < TILE_N * TILE_K / 4)

// Rows and columns past the edge repeat the last one, and are never stored.
#define FETCH(k0) \
    EACH_A next_a[i] = load_a(batch, min(m0 + at / (TILE_K / 4), M - 1), (k0) + at % (TILE_K / 4) * 4); \
{% if b_along_k %}
    EACH_B next_b[i] = load_b(batch, (k0) + at % (TILE_K / 4) * 4, min(n0 + at / (TILE_K / 4), PADDED_N - 1))
{% else %}
    EACH_B next_b[i] = load_b(batch, (k0) + at / (TILE_N / 4), min(n0 + at % (TILE_N / 4) * 4, PADDED_N - 4))
{% endif %}

KERNEL {
    BIND_POINTERS;
    local vector_t slice_a[2][TILE_K][TILE_M / 4 + 1], slice_b[2][TILE_K][TILE_N / 4];
    const uint item = get_local_id(0), group = get_group_id(0);
    const uint across = (N + TILE_N - 1) / TILE_N, down = (M + TILE_M - 1) / TILE_M;
    const int batch = group / across / down, m0 = group / across % down * TILE_M, n0 = group % across * TILE_N;
    const int x = item % ACROSS, y = item / ACROSS;

    vector_t sums[ITEM_M][ITEM_N / 4], next_a[A_LOADS], next_b[B_LOADS];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) sums[i][j] = 0;
    FETCH(0);
    for (int k0 = 0, side = 0; k0 < K; k0 += TILE_K, side ^= 1) {
        EACH_A {
            local value_t *column = (local value_t *)slice_a[side][at % (TILE_K / 4) * 4] + at / (TILE_K / 4);
            column[0] = next_a[i].s0, column[TILE_M + 4] = next_a[i].s1;
            column[2 * (TILE_M + 4)] = next_a[i].s2, column[3 * (TILE_M + 4)] = next_a[i].s3;
        }
{% if b_along_k %}
        EACH_B {
            local value_t *column = (local value_t *)slice_b[side][at % (TILE_K / 4) * 4] + at / (TILE_K / 4);
            column[0] = next_b[i].s0, column[TILE_N] = next_b[i].s1;
            column[2 * TILE_N] = next_b[i].s2, column[3 * TILE_N] = next_b[i].s3;
        }
{% else %}
        EACH_B slice_b[side][at / (TILE_N / 4)][at % (TILE_N / 4)] = next_b[i];
{% endif %}
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k0 + TILE_K < K) { FETCH(k0 + TILE_K); }
        {{ "" if cpu else "UNROLL " }}for (int k = 0; k < TILE_K; k++) {
            UNROLL for (int i = 0; i < ITEM_M; i += 4) UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
                const vector_t a = slice_a[side][k][y + i / 4 * DOWN], b = slice_b[side][k][x + j * ACROSS];
                sums[i][j] += a.s0 * b, sums[i + 1][j] += a.s1 * b, sums[i + 2][j] += a.s2 * b, sums[i + 3][j] += a.s3 * b;
            }
        }
    }

    {{ "" if cpu else "UNROLL " }}for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
        const int m = m0 + (y + i / 4 * DOWN) * 4 + i % 4, n = n0 + (x + j * ACROSS) * 4;
        if (m >= M) continue;
        if (n + 4 <= N) store4(batch, m, n, epilogue4(batch, m, n, sums[i][j]));
{% if ragged %}
        else {
            vector_t rest = sums[i][j];
            for (int single = n; single < N; single++, rest = rest.s1230)
                store1(batch, m, single, epilogue1(batch, m, single, rest.s0));
        }
{% endif %}
    }
}
