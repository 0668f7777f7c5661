// The same product on a CPU, for packed weights. A vector holds one word of each of WIDTH neighbouring columns, and
// a work item takes COLUMNS vectors all the way along K. Codes are converted where they lie in their word, and the
// row's values lowered to match. The zero point leaves the sum, as zero times the sum of the row's values.
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN UNROLL for (int j = 0; j < COLUMNS; j++)
#define COLUMN min(n0 + j * WIDTH, (N - 1) / WIDTH * WIDTH)
#define IN_WORD {{ 32 // slot }}

KERNEL {
    BIND_POINTERS;
    const uint across = (N + COLUMNS * WIDTH - 1) / (COLUMNS * WIDTH);
    const int batch = get_group_id(0) / across, n0 = get_group_id(0) % across * (COLUMNS * WIDTH);
    float{{ width }} sums[ROWS][COLUMNS], parts[ROWS][COLUMNS];
    EACH_ROW EACH_COLUMN sums[i][j] = 0;

    for (int k0 = 0; k0 < K; k0 += SHARED) {
        float4 a[ROWS][SHARED / 4], row_sums[ROWS];
        EACH_ROW {
            row_sums[i] = 0;
            UNROLL for (int k = 0; k < SHARED; k += 4) {
                const float4 values = load_a(batch, min(i, M - 1), k0 + k);
                const int4 bits = (k + (int4)(0, 1, 2, 3)) * {{ slot }} % 16;
                row_sums[i] += values, a[i][k / 4] = values * as_float4((127 - bits) << 23);
            }
            EACH_COLUMN parts[i][j] = 0;
        }
        ROLLED for (int k = 0; k < SHARED; k += IN_WORD) {
            int{{ width }} words[COLUMNS];
            EACH_COLUMN words[j] = load_words(batch, COLUMN, (uint)(k0 + k) / IN_WORD);
            UNROLL for (int bit = 0; bit < 32; bit += {{ slot }}) EACH_COLUMN {
                const float{{ width }} code = convert_float{{ width }}((bit < 16 ? words[j] : words[j] >> 16) & {{ 2 ** slot - 1 }} << bit % 16);
                EACH_ROW parts[i][j] += code * ((const float *)a[i])[k + bit / {{ slot }}];
            }
        }
        EACH_ROW EACH_COLUMN {
            const float row_sum = row_sums[i].s0 + row_sums[i].s1 + row_sums[i].s2 + row_sums[i].s3;
            sums[i][j] += (parts[i][j] - load_zero(batch, COLUMN, k0) * row_sum) * load_scale(batch, COLUMN, k0);
        }
    }

    float{{ width }} totals[ROWS][COLUMNS];
    EACH_ROW EACH_COLUMN totals[i][j] = sums[i][j] * load_gain(batch, COLUMN);
    ROLLED for (int m = 0; m < M; m++) ROLLED for (int n = n0; n < min(N, n0 + COLUMNS * WIDTH); n++)
        store1(batch, m, n, epilogue1(batch, m, n, ((const float *)totals[m])[n - n0]));
}
