// A product with few rows, whose time is that of reading the weights once. A group computes ROWS x COLUMNS of the
// result. Its work items take turns along K, and each starts a 16-byte load of every column before it uses any.
#define VALUES (ROWS * COLUMNS)
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN UNROLL for (int j = 0; j < COLUMNS; j++)
// Rows and columns past the edge repeat the last one, and are never stored.
#define ROW min(m0 + i, M - 1)
#define COLUMN (N % COLUMNS ? min(n0 + j, N - 1) : n0 + j)

INLINE float add_products(float sum, float8 a, float8 b) {
    return sum{% for each in range(8) %} + a.s{{ each }} * b.s{{ each }}{% endfor %};
}
{% if slot %}

// A code less its zero point, in two instructions. The code's bits become those of a float in which the lowest
// is worth 1. They lie at bit 7 or above, so that subtracting a zero point in 128ths is exact.
INLINE float steps_of(uint word, int place, float zero) {
    const int bit = place * {{ slot }} % 16 + 7;
    const uint moved = place * {{ slot }} < 16 ? word << 7 : word >> 9, mask = {{ 2 ** slot - 1 }}u << bit, base = (150u - bit) << 23;
{% if ptx %}
    uint bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(bits) : "r"(moved), "r"(mask), "r"(base));
{% else %}
    const uint bits = moved & mask | base;
{% endif %}
    return as_float(bits) - (as_float(base) + zero);
}
{% endif %}

KERNEL {
    BIND_POINTERS;
    local float partial[VALUES][LANES + 1], gathered[LANES];
    const uint lane = get_local_id(0), group = get_group_id(0);
    const uint down = (M + ROWS - 1) / ROWS, across = (N + COLUMNS - 1) / COLUMNS;
    const int batch = group / down / across, m0 = group % down * ROWS, n0 = group / down % across * COLUMNS;

    float sums[ROWS][COLUMNS];
    EACH_ROW EACH_COLUMN sums[i][j] = 0;
    _Pragma("unroll 1") for (int chunk = lane; chunk < CHUNKS; chunk += LANES) {
        const int k = chunk * CHUNK;
{% if slot %}
        uint4 words[COLUMNS];
        EACH_COLUMN words[j] = as_uint4(load_words(batch, COLUMN, chunk * 4));
{% for run in range(0, chunk, shared) %}
        {
            float scales[COLUMNS], zeros[COLUMNS], parts[ROWS][COLUMNS];
            float8 a[ROWS];
            EACH_COLUMN scales[j] = load_scale(batch, COLUMN, k + {{ run }}), zeros[j] = load_zero(batch, COLUMN, k + {{ run }});
            EACH_ROW EACH_COLUMN parts[i][j] = 0;
{% for first in range(run, run + shared, 8) %}
            EACH_ROW a[i] = load_a(batch, ROW, k + {{ first }});
            EACH_COLUMN {
                const float8 b = (float8)(
{% for at in range(first, first + 8) %}
                    steps_of(words[j].s{{ at * slot // 32 }}, {{ at % (32 // slot) }}, zeros[j]){{ ");" if loop.last else "," }}
{% endfor %}
                EACH_ROW parts[i][j] = add_products(parts[i][j], a[i], b);
            }
{% endfor %}
            EACH_ROW EACH_COLUMN sums[i][j] += parts[i][j] * scales[j];
        }
{% endfor %}
{% else %}
        float8 b[COLUMNS];
        EACH_COLUMN b[j] = load_b(batch, COLUMN, k);
        EACH_ROW {
            const float8 a = load_a(batch, ROW, k);
            EACH_COLUMN sums[i][j] = add_products(sums[i][j], a, b[j]);
        }
{% endif %}
    }

    // The lanes' sums are added in two rounds, the first with every work item busy.
    EACH_ROW EACH_COLUMN partial[i * COLUMNS + j][lane] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    UNROLL for (int each = 0; each < VALUES; each++) total += partial[lane % VALUES][lane / VALUES * VALUES + each];
    gathered[lane] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int m = m0 + lane / COLUMNS, n = n0 + lane % COLUMNS;
    if (lane < VALUES && m < M && n < N) {
        UNROLL for (int each = VALUES; each < LANES; each += VALUES) total += gathered[lane + each];
        store1(batch, m, n, epilogue1(batch, m, n, total{{ " * load_gain(batch, n)" if slot }}));
    }
}
