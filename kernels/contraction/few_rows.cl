// A product with few rows, whose time is that of reading the weights once. A group computes COLUMNS columns of the
// result. Its work items take turns along K, and each starts a 16-byte load of every column before it uses any.
#define VALUES (ROWS * COLUMNS)
#define EACH_ROW UNROLL for (int i = 0; i < ROWS; i++)
#define EACH_COLUMN UNROLL for (int j = 0; j < COLUMNS; j++)
// Rows and columns past the edge repeat the last one, and are never stored.
#define ROW min(i, M - 1)
#define COLUMN (N % COLUMNS ? min(n0 + j, N - 1) : n0 + j)

INLINE float add_products(float sum, float8 a, float8 b) {
    return sum{% for each in range(8) %} + a.s{{ each }} * b.s{{ each }}{% endfor %};
}

// NVIDIA's compiler saves registers by moving each load down to its use, which leaves one in flight and not all.
// This branch is never taken, but it needs every load, and so they all start before it.
#define AWAIT_LOADS(bits, others) { uint seen = get_global_offset(0) & (others); EACH_COLUMN seen &= (bits); if (seen) break; }
{% if slot %}

// One shift of a word puts all of its upper codes within a float's mantissa. No code is moved by itself.
#define MOVED(word, bit) (bit < 16 ? word : word >> 12)
#define PLACE(bit) (bit < 16 ? bit : bit - 12)
#define MASK(bit) ({{ 2 ** slot - 1 }}u << PLACE(bit))
{% if subnormal %}
// As they lie, a code's bits are a subnormal float, and the row's values are raised to match. That limits their
// range, though far less than half precision does.
#define CODE(word, bit) as_float(MOVED(word, bit) & MASK(bit))
#define RAISE(bit) (0x1p75f / (1 << PLACE(bit)))
#define RESTORE 0x1p74f
{% else %}
// A code's bits get the exponent that makes the lowest worth 1, which is quicker than converting them.
INLINE float with_exponent(uint word, uint mask, uint exponent) {
{% if ptx %}
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(exponent));
{% else %}
    word = word & mask | exponent;
{% endif %}
    return as_float(word) - as_float(exponent);
}
#define CODE(word, bit) with_exponent(MOVED(word, bit), MASK(bit), (150u - PLACE(bit)) << 23)
#define RAISE(bit) 1.0f
#define RESTORE 1.0f
{% endif %}
{% endif %}

KERNEL {
    BIND_POINTERS;
    LOCAL(float, partial, VALUES * (LANES + 1));
    LOCAL(float, gathered, LANES);
    const uint lane = get_local_id(0), group = get_group_id(0);
    const uint across = (N + COLUMNS - 1) / COLUMNS;
    const int batch = group / across, n0 = group % across * COLUMNS;
    const int m = lane / COLUMNS, n = n0 + lane % COLUMNS;  // what this work item will store
    const float gain = {{ "load_gain(batch, min(n, N - 1))" if slot else 1 }};

    float sums[ROWS][COLUMNS];
    EACH_ROW EACH_COLUMN sums[i][j] = 0;
    _Pragma("unroll 1") for (int chunk = lane; chunk < CHUNKS; chunk += LANES) {
        const int k = chunk * CHUNK;
{% if slot %}
        uint4 words[COLUMNS];
        EACH_COLUMN words[j] = as_uint4(load_words(batch, COLUMN, chunk * 4));
{% if row_first %}
        float8 row[CHUNK / 8];
        uint row_bits = as_uint(gain);
        UNROLL for (int at = 0; at < CHUNK / 8; at++) row[at] = load_a(batch, 0, k + at * 8), row_bits &= as_uint(row[at].s0) & as_uint(row[at].s4);
{% endif %}
{% for run in range(0, chunk, shared) %}
        {
            // The zero point leaves the sum: (code - zero) * a is summed as code * a, less zero times the sum of a.
            float scales[COLUMNS], zeros[COLUMNS], parts[ROWS][COLUMNS], row_sums[ROWS];
            float8 a[ROWS];
            EACH_COLUMN scales[j] = load_scale(batch, COLUMN, k + {{ run }}), zeros[j] = load_zero(batch, COLUMN, k + {{ run }});
{% if loop.first %}
            AWAIT_LOADS(words[j].s0 & as_uint(scales[j]) & as_uint(zeros[j]), {{ "row_bits" if row_first else "as_uint(gain)" }});
{% endif %}
            EACH_ROW { row_sums[i] = 0; EACH_COLUMN parts[i][j] = 0; }
{% for first in range(run, run + shared, 8) %}
{% set places = range(first * slot, (first + 8) * slot, slot) %}
            EACH_ROW {
                a[i] = {{ "row[%d]" % (first // 8) if row_first else "load_a(batch, ROW, k + %d)" % first }};
                row_sums[i] = add_products(row_sums[i], a[i], (float8)1);
                a[i] *= (float8)({% for at in places %}RAISE({{ at % 32 }}){{ ");" if loop.last else ", " }}{% endfor %}

            }
            EACH_COLUMN {
                const float8 b = (float8)({% for at in places %}CODE(words[j].s{{ at // 32 }}, {{ at % 32 }}){{ ");" if loop.last else ", " }}{% endfor %}

                EACH_ROW parts[i][j] = add_products(parts[i][j], a[i], b);
            }
{% endfor %}
            EACH_ROW EACH_COLUMN sums[i][j] += (parts[i][j] * RESTORE - zeros[j] * row_sums[i]) * scales[j];
        }
{% endfor %}
{% else %}
        float8 b[COLUMNS];
        EACH_COLUMN b[j] = load_b(batch, COLUMN, k);
        AWAIT_LOADS(as_uint(b[j].s0), ~0u);
        EACH_ROW {
            const float8 a = load_a(batch, ROW, k);
            EACH_COLUMN sums[i][j] = add_products(sums[i][j], a, b[j]);
        }
{% endif %}
    }

    // The lanes' sums are added in two rounds, the first with every work item busy.
    EACH_ROW EACH_COLUMN partial[(i * COLUMNS + j) * (LANES + 1) + lane] = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    UNROLL for (int each = 0; each < VALUES; each++) total += partial[lane % VALUES * (LANES + 1) + lane / VALUES * VALUES + each];
    gathered[lane] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (lane < VALUES && m < M && n < N) {
        UNROLL for (int each = VALUES; each < LANES; each += VALUES) total += gathered[lane + each];
        store1(batch, m, n, epilogue1(batch, m, n, total * gain));
    }
}
