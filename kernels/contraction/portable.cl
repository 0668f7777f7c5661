// A group computes TILE_M x TILE_N of the result, and each work item ITEM_M x ITEM_N of that, in blocks of 4 x 4
// spread so that neighbours read neighbouring vectors. One slice of K is fetched while the last is multiplied.
// With several TEAMS, each multiplies its own part of every slice, and they add their sums through local memory.
#define ACROSS (TILE_N / ITEM_N)
#define DOWN (TILE_M / ITEM_M)
#define THREADS (ACROSS * DOWN * TEAMS)
#define TEAM_K (TILE_K / TEAMS)
#define LINE_A(k) (slices_a + (side * TILE_K + (k)) * (TILE_M / 4 + 1))
#define LINE_B(k) (slices_b + (side * TILE_K + (k)) * (TILE_N / 4))
#define A_LOADS ((TILE_M * TILE_K / 4 + THREADS - 1) / THREADS)
#define B_LOADS ((TILE_N * TILE_K / 4 + THREADS - 1) / THREADS)
#define EACH_A UNROLL for (int i = 0, at = item; i < A_LOADS; i++, at += THREADS) \
    if (A_LOADS * THREADS == TILE_M * TILE_K / 4 || at < TILE_M * TILE_K / 4)
#define EACH_B UNROLL for (int i = 0, at = item; i < B_LOADS; i++, at += THREADS) \
    if (B_LOADS * THREADS == TILE_N * TILE_K / 4 || at < TILE_N * TILE_K / 4)

// The row and the k of a vector that runs along K. Four neighbours at most share a row, or they would share banks.
#if TILE_K > 16
#define ROW(at, rows) (at / 4 % (rows))
#define DEPTH(at, rows) (at % 4 * 4 + at / (4 * (rows)) * 16)
#else
#define ROW(at, rows) (at / (TILE_K / 4))
#define DEPTH(at, rows) (at % (TILE_K / 4) * 4)
#endif

// Rows and columns past the edge repeat the last one, and are never stored.
#define FETCH(k0) \
    EACH_A next_a[i] = load_a(batch, min(m0 + ROW(at, TILE_M), M - 1), (k0) + DEPTH(at, TILE_M)); \
{% if b_along_k %}
    EACH_B next_b[i] = load_b(batch, (k0) + DEPTH(at, TILE_N), min(n0 + ROW(at, TILE_N), PADDED_N - 1))
{% else %}
    EACH_B next_b[i] = load_b(batch, (k0) + at / (TILE_N / 4), min(n0 + at % (TILE_N / 4) * 4, PADDED_N - 4))
{% endif %}

INLINE void finish(PARAMETERS, int batch, int m, int n, vector_t sum) {
    if (m >= M) return;
    if (n + 4 <= N) store4(batch, m, n, epilogue4(batch, m, n, sum));
{% if ragged %}
    else for (; n < N; n++, sum = sum.s1230) store1(batch, m, n, epilogue1(batch, m, n, sum.s0));
{% endif %}
}

KERNEL {
    BIND_POINTERS;
    local vector_t slices_a[2 * TILE_K * (TILE_M / 4 + 1)], slices_b[2 * TILE_K * (TILE_N / 4)];
    const uint item = get_local_id(0), group = get_group_id(0);
    const uint across = (N + TILE_N - 1) / TILE_N, down = (M + TILE_M - 1) / TILE_M;
    const int batch = group / across / down, m0 = group / across % down * TILE_M, n0 = group % across * TILE_N;
    const int team = TEAMS > 1 ? item / (ACROSS * DOWN) : 0, x = item % ACROSS, y = item / ACROSS - team * DOWN;

    vector_t sums[ITEM_M][ITEM_N / 4], next_a[A_LOADS], next_b[B_LOADS];
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++) sums[i][j] = 0;
    FETCH(0);
    for (int k0 = 0, side = 0; k0 < K; k0 += TILE_K, side ^= 1) {
        EACH_A {
            local value_t *column = (local value_t *)LINE_A(DEPTH(at, TILE_M)) + ROW(at, TILE_M);
            column[0] = next_a[i].s0, column[TILE_M + 4] = next_a[i].s1;
            column[2 * (TILE_M + 4)] = next_a[i].s2, column[3 * (TILE_M + 4)] = next_a[i].s3;
        }
{% if b_along_k %}
        EACH_B {
            local value_t *column = (local value_t *)LINE_B(DEPTH(at, TILE_N)) + ROW(at, TILE_N);
            column[0] = next_b[i].s0, column[TILE_N] = next_b[i].s1;
            column[2 * TILE_N] = next_b[i].s2, column[3 * TILE_N] = next_b[i].s3;
        }
{% else %}
        EACH_B LINE_B(0)[at] = next_b[i];
{% endif %}
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k0 + TILE_K < K) { FETCH(k0 + TILE_K); }
        {{ "" if cpu else "UNROLL " }}for (int step = 0; step < TEAM_K; step++) {
            const int k = team * TEAM_K + step;
            UNROLL for (int i = 0; i < ITEM_M; i += 4) UNROLL for (int j = 0; j < ITEM_N / 4; j++) {
                const vector_t a = LINE_A(k)[y + i / 4 * DOWN], b = LINE_B(k)[x + j * ACROSS];
                sums[i][j] += a.s0 * b, sums[i + 1][j] += a.s1 * b, sums[i + 2][j] += a.s2 * b, sums[i + 3][j] += a.s3 * b;
            }
        }
    }

#if TEAMS > 1
    local vector_t *parts = slices_b;
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++)
        parts[(team * TILE_M + (y + i / 4 * DOWN) * 4 + i % 4) * (TILE_N / 4) + x + j * ACROSS] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = item; at < TILE_M * TILE_N / 4; at += THREADS) {
        vector_t sum = parts[at];
        UNROLL for (int other = 1; other < TEAMS; other++) sum += parts[other * (TILE_M * TILE_N / 4) + at];
        finish(ARGUMENTS, batch, m0 + at / (TILE_N / 4), n0 + at % (TILE_N / 4) * 4, sum);
    }
#else
    {{ "" if cpu else "UNROLL " }}for (int i = 0; i < ITEM_M; i++) UNROLL for (int j = 0; j < ITEM_N / 4; j++)
        finish(ARGUMENTS, batch, m0 + (y + i / 4 * DOWN) * 4 + i % 4, n0 + (x + j * ACROSS) * 4, sums[i][j]);
#endif
}
