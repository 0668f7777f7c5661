// The product on NVIDIA's tensor cores. A group works through tiles of TILE_M x TILE_N. Each four warps own
// FRAGMENTS blocks of 64 rows, and K passes through local memory in steps of 128 bytes, AHEAD steps early.
// Float32 is three TF32 products: each operand is a high part plus a remainder, and only low x low is dropped.
// The operands' sums may be cut into PIECES of length K, each of which gives a batch of the result.
// A may be two tensors side by side: from FIRST_K on, it is the REST.
{% include "primitives.cl" %}
{% if unpacks %}
{% include "contraction/unpacking.cl" +%}
{% endif %}

#define SPAN 128
#define CHUNK (16 / ELEMENT_BYTES)
#define STEP_K (8 * CHUNK)
#define STEPS ((K + STEP_K - 1) / STEP_K)
#define SLICES (K < STEP_K ? (K + 2 * CHUNK - 1) / (2 * CHUNK) : 4)  // of 32 bytes, in a step
#define STAGE_BYTES ((TILE_M + PLANES * TILE_N) * 128)
#define ROWS_AT_ONCE (THREADS / 8)
#define EACH_FRAGMENT UNROLL for (int f = 0; f < FRAGMENTS; f++)
#define EACH_SLICE UNROLL for (int slice = 0; slice < 4; slice++) if (slice < SLICES)

// The 16-byte chunk c of row r lies at c ^ (r & 7): free of bank conflicts for ldmatrix, and what wgmma expects.
INLINE uint chunk_at(uint base, uint row, uint chunk) { return base + row * 128 + ((chunk ^ (row & 7)) << 4); }

// A lane ends up with columns 2q and 2q + 1 of every eight. Rows of B are dealt so that those are WIDTH
// neighbours of the result, which the epilogue can then read and write 16 bytes at a time, with no exchange.
INLINE int column_of(uint row) {
    return row / (4 * WIDTH) * (4 * WIDTH) + row % 8 / 2 * WIDTH + row % (4 * WIDTH) / 8 * 2 + row % 2;
}

typedef struct { int batch, m, n; } Corner;

// Neighbouring groups share rows of A. In a wide product they go down bands of rows, to share B in L2 as well.
INLINE Corner corner_of(uint tile, uint batches, uint down, uint across) {
    const uint within = batches == 1 ? tile : tile % (down * across), first = within / (BAND * across) * BAND;
    const uint height = BAND == 1 ? 1 : min((uint)BAND, down - first), place = within % (BAND * across);
    return (Corner){batches == 1 ? 0 : tile / (down * across), (first + place % height) * TILE_M, place / height * TILE_N};
}

// Rows past the edge are zeros. Repeating the last row instead would have every group queue at one line of L2.
#define FETCH_A(at, pointer, name, k) { UNROLL for (int row = 0; row < TILE_M; row += ROWS_AT_ONCE) { \
    const int m = at.m + row + (int)(item / 8); \
    copy_async(to + row * 128, pointer + address_##name(batch, m, k), wanted & m < M & inside_##name(batch, m, k), REUSED_A); } }
#define FETCH(at, step) { \
    if ((step) < STEPS) { \
        const uint to = chunk_at(shared + (uint)(step) % STAGES * STAGE_BYTES, item / 8, item % 8); \
        const int along = (step) * STEP_K + item % 8 * CHUNK, wanted = K % STEP_K == 0 || along < K; \
        const int batch = (uint)at.batch / PIECES, k = (uint)at.batch % PIECES * K + along; \
{% if two_parts %}
        if (k - (int)(item % 8 * CHUNK) >= FIRST_K) FETCH_A(at, REST, rest, k - FIRST_K) else \
{% endif %}
        FETCH_A(at, A, a, k) \
{% if unpacks %}
        UNPACK_B(at) \
{% else %}
        UNROLL for (int plane = 0; plane < PLANES; plane++) UNROLL for (int row = 0; row < TILE_N; row += ROWS_AT_ONCE) { \
            if (TILE_N % ROWS_AT_ONCE && row + item / 8 >= TILE_N) continue; \
            const int n = at.n + column_of(row + item / 8); \
            copy_async(to + (TILE_M + plane * TILE_N + row) * 128, B + address_b(plane, batch, n, k), \
                       wanted & (N % TILE_N == 0 || n < N) & inside_b(plane, batch, n, k), REUSED_B); \
        } \
{% endif %}
    } \
    commit_copies(); }

#define LOAD_A(to, f, slice) load_matrices(to, chunk_at(stage, first_row + (f) * 64 + lane % 16, (slice) * 2 + lane / 16))
#define LOAD_B(to, row, slice) \
    load_matrices(to, chunk_at(stage + TILE_M * 128, (row) + lane % 8 + lane / 16 * 8, (slice) * 2 + lane / 8 % 2))
#define SPLIT(high, low) UNROLL for (int i = 0; i < 4; i++) { \
    const float x = as_float(high[i]); \
    high[i] = as_uint(to_tf32(x)), low[i] = as_uint(x - to_tf32(x)); }

KERNEL {
    BIND_POINTERS;
    DECLARE_LOCAL(STAGES * STAGE_BYTES);
    const uint item = get_local_id(0), lane = item % 32, block_row = item / 128 * (FRAGMENTS * 64);
    const uint first_row = block_row + item / 32 % 4 * 16;
    const uint down = (M + TILE_M - 1) / TILE_M, across = (N + TILE_N - 1) / TILE_N, tiles = BATCHES * down * across;

    Corner next = corner_of(get_group_id(0), BATCHES, down, across);
    for (int step = 0; step < AHEAD; step++) FETCH(next, step);
    for (uint tile = get_group_id(0); tile < tiles; tile += get_num_groups(0)) {
        const Corner at = next;
        float sums[FRAGMENTS][TILE_N / 2];
        EACH_FRAGMENT UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[f][i] = 0;
{% if wgmma_columns and split %}
        float part[TILE_N / 2] = {0};
{% endif %}

        _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) {
            wait_for_copies(AHEAD - 1);
{% if wgmma_columns %}
            show_copies_to_wgmma();
{% endif %}
            barrier(CLK_LOCAL_MEM_FENCE);
            const uint stage = shared + (uint)step % STAGES * STAGE_BYTES;
{% if wgmma_columns and not split %}
            begin_wgmma();
            EACH_SLICE EACH_FRAGMENT
                wgmma_half(sums[f], stage + (block_row + f * 64) * 128 + slice * 32, stage + TILE_M * 128 + slice * 32, 1);
            commit_wgmma();
            FETCH(at, step + AHEAD);
            wait_for_wgmma(OVERLAP);
{% elif wgmma_columns %}
            // Tensor cores truncate as they sum, so each step starts from zero and is added here, with rounding.
            uint high[4][4], low[4][4];
            EACH_SLICE { LOAD_A(high[slice], 0, slice); }
            EACH_SLICE {
                const uint b = stage + TILE_M * 128 + slice * 32;
                SPLIT(high[slice], low[slice]);
                pin_fragment(high[slice]);
                pin_fragment(low[slice]);
                begin_wgmma();
                if (slice == 0) wgmma_tf32(part, low[slice], b, 0);
                else wgmma_tf32(part, low[slice], b, 1);
                wgmma_tf32(part, high[slice], b + TILE_N * 128, 1);
                wgmma_tf32(part, high[slice], b, 1);
            }
            commit_wgmma();
            FETCH(at, step + AHEAD);
            wait_for_wgmma(0);
            pin_sums(part);
            UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[0][i] += part[i];
{% else %}
            FETCH(at, step + AHEAD);
            EACH_SLICE {
                uint a[FRAGMENTS][4], b[4];
                EACH_FRAGMENT LOAD_A(a[f], f, slice);
{% if split %}
                uint low_a[FRAGMENTS][4], low_b[4];
                EACH_FRAGMENT SPLIT(a[f], low_a[f]);
{% endif %}
                UNROLL for (int j = 0; j < TILE_N / 16; j++) {
                    LOAD_B(b, j * 16, slice);
{% if split %}
                    LOAD_B(low_b, TILE_N + j * 16, slice);
                    EACH_FRAGMENT UNROLL for (int h = 0; h < 2; h++) {
                        float part[4] = {0};  // tensor cores truncate as they sum
                        mma_tf32(part, low_a[f], b[2 * h], b[2 * h + 1]);
                        mma_tf32(part, a[f], low_b[2 * h], low_b[2 * h + 1]);
                        mma_tf32(part, a[f], b[2 * h], b[2 * h + 1]);
                        UNROLL for (int i = 0; i < 4; i++) sums[f][j * 8 + h * 4 + i] += part[i];
                    }
{% else %}
                    EACH_FRAGMENT UNROLL for (int h = 0; h < 2; h++) mma_half(sums[f] + j * 8 + h * 4, a[f], b[2 * h], b[2 * h + 1]);
{% endif %}
                }
            }
{% endif %}
        }
{% if wgmma_columns and not split %}
        wait_for_wgmma(0);
        EACH_FRAGMENT pin_sums(sums[f]);
{% endif %}

        // The next tile's first steps arrive during this one's epilogue.
        if (PERSISTENT && tile + get_num_groups(0) < tiles) {
            barrier(CLK_LOCAL_MEM_FENCE);
            next = corner_of(tile + get_num_groups(0), BATCHES, down, across);
            for (int step = 0; step < AHEAD; step++) FETCH(next, step);
        }

        // RUN vectors of each of a lane's two rows are computed before any is stored, so that their reads overlap.
#define EACH_IN_RUN UNROLL for (int j = run; j < run + RUN; j++) UNROLL for (int h = 0; h < 2; h++) if (j < TILE_N / (4 * WIDTH))
#define ROW (at.m + (int)(first_row + lane / 4) + f * 64 + h * 8)
#define COLUMN (at.n + (j * 4 + (int)(lane % 4)) * WIDTH)
#define SUM(i) sums[f][j * 2 * WIDTH + (i) / 2 * 4 + h * 2 + (i) % 2]
#define SUMS (float{{ width }})({% for i in range(width) %}SUM({{ i }}){{ "" if loop.last else ", " }}{% endfor %})
        EACH_FRAGMENT UNROLL for (int run = 0; run < TILE_N / (4 * WIDTH); run += RUN) {
            if (N >= WIDTH) {
                RESULT({{ width }}) results[RUN][2];
                EACH_IN_RUN results[j - run][h] = epilogue{{ width }}(
                    at.batch, min(ROW, M - 1), N % TILE_N ? min(COLUMN, (N / WIDTH - 1) * WIDTH) : COLUMN, SUMS);
                EACH_IN_RUN if (ROW < M && (N % TILE_N == 0 || COLUMN + WIDTH <= N))
                    store{{ width }}(at.batch, ROW, COLUMN, results[j - run][h]);
            }
        }
{% if ragged %}
        EACH_FRAGMENT UNROLL for (int h = 0; h < 2; h++) {
            const int first = N / WIDTH * WIDTH;
            float{{ width }} rest = 0;
            int mine = 0;
            UNROLL for (int j = 0; j < TILE_N / (4 * WIDTH); j++) if (COLUMN == first) rest = SUMS, mine = ROW < M;
            _Pragma("unroll 1") for (int n = first; mine && n < N; n++, rest = rest.s{{ "12345670" if width == 8 else "1230" }})
                store1(at.batch, ROW, n, epilogue1(at.batch, ROW, n, rest.s0));
        }
{% endif %}
        if (!PERSISTENT) break;
    }
}
