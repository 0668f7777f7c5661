// NVIDIA's tensor cores, through inline PTX. An address is a uint in local memory. A fragment's layout over
// the 32 lanes of a warp is PTX's own. The tests hold a plain OpenCL C version of this file.
#define DECLARE_LOCAL(bytes) LOCAL(uint4, memory, ((bytes) + 1024) / 16); const uint shared = ((uint)(size_t)memory + 1023) & ~1023u

// Starts copying 16 bytes, or zeros if not `inside`. Copies are committed in groups, which end in order.
// What this compute unit will read again is `reused`, and kept in L1.
#define CP_ASYNC(cache, to, from, inside) \
    asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"((inside) ? 16 : 0))
#define copy_async(to, from, inside, reused) \
    do { if (reused) CP_ASYNC("ca", to, from, inside); else CP_ASYNC("cg", to, from, inside); } while (0)
#define commit_copies() asm volatile("cp.async.commit_group;")
#define wait_for_copies(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")
#define load_word(to, address) asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to) : "r"(address))
#define store_chunk(to, words) asm volatile("st.shared.v4.u32 [%0], { %1, %2, %3, %4 };" \
    :: "r"(to), "r"((words).x), "r"((words).y), "r"((words).z), "r"((words).w) : "memory")

// Four 8 x 8 matrices of halves. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
#define LDMATRIX(kind, to, address) asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 { %0, %1, %2, %3 }, [%4];" \
    : "=r"((to)[0]), "=r"((to)[1]), "=r"((to)[2]), "=r"((to)[3]) : "r"(address))
#define load_matrices(to, address) LDMATRIX("", to, address)
#define load_matrices_transposed(to, address) LDMATRIX(".trans", to, address)

// One warp adds a 16 x 8 product to `sums`, over 32 bytes of K.
#define MMA(shape, sums, a, b0, b1) asm("mma.sync.aligned." shape ".f32 { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };" \
    : "+f"((sums)[0]), "+f"((sums)[1]), "+f"((sums)[2]), "+f"((sums)[3]) \
    : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"(b0), "r"(b1))
#define mma_half(sums, a, b0, b1) MMA("m16n8k16.row.col.f32.f16.f16", sums, a, b0, b1)
#define mma_tf32(sums, a, b0, b1) MMA("m16n8k8.row.col.f32.tf32.tf32", sums, a, b0, b1)

INLINE uint pack_halves(float low, float high) {
    uint packed;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(low), "f"(high));
    return packed;
}

INLINE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#define from_lane_xor(to, value, mask) asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(to) : "f"(value), "r"(mask))
{% if wgmma_columns is defined and wgmma_columns %}
{% set count = wgmma_columns // 2 %}
{% macro names(first, count) %}{ {% for i in range(first, first + count) %}%{{ i }}{{ "" if loop.last else ", " }}{% endfor %} }{% endmacro %}
{% macro operands(count) %}{% for i in range(count) %}"+f"((s)[{{ i }}]){{ "" if loop.last else ", " }}{% endfor %}{% endmacro %}

// Four warps add a 64 x {{ wgmma_columns }} product to `sums`, over 32 bytes of K, in the background. Operands in local memory
// have rows of SPAN bytes, swizzled. "//90a " hides an instruction from the compiler until the PTX is retargeted.
// Unless `adds`, the sums start again from zero.
#define DESCRIPTOR(address, block) as_ulong((uint2)(((address) & 0x3FFFF) >> 4 | (block) << 12, SPAN / 2 | 128u / SPAN << 30))
#define SUM_OPERANDS(s) {{ operands(count) }}
#define FRAGMENT(a) "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3])

#define wgmma_half(sums, a, b, adds) asm volatile( \
    "//90a wgmma.mma_async.sync.aligned.m64n{{ wgmma_columns }}k16.f32.f16.f16 {{ names(0, count) }}, %{{ count }}, %{{ count + 1 }}, " #adds ", 1, 1, 0, 0;" \
    : SUM_OPERANDS(sums) : "l"(DESCRIPTOR(a, 16)), "l"(DESCRIPTOR(b, 16)))
// Here A is in registers.
#define wgmma_tf32(sums, a, b, adds) asm volatile( \
    "//90a wgmma.mma_async.sync.aligned.m64n{{ wgmma_columns }}k8.f32.tf32.tf32 {{ names(0, count) }}, {{ names(count, 4) }}, %{{ count + 4 }}, " #adds ", 1, 1;" \
    : SUM_OPERANDS(sums) : FRAGMENT(a), "l"(DESCRIPTOR(b, 16)))
{% if transposed_columns is defined %}
{% set count = transposed_columns // 2 %}
// So it is here, and B has a row for each of 16 K. Its {{ transposed_columns }} columns lie in runs of SPAN bytes, `block` bytes apart.
#define wgmma_half_transposed(sums, a, b, block) asm volatile( \
    "//90a wgmma.mma_async.sync.aligned.m64n{{ transposed_columns }}k16.f32.f16.f16 {{ names(0, count) }}, {{ names(count, 4) }}, %{{ count + 4 }}, 1, 1, 1, 1;" \
    : TRANSPOSED_OPERANDS(sums) : FRAGMENT(a), "l"(DESCRIPTOR(b, block)))
#define TRANSPOSED_OPERANDS(s) {{ operands(count) }}
#define pin_transposed_sums(sums) asm volatile("" : TRANSPOSED_OPERANDS(sums) :: "memory")
{% endif %}
#define show_copies_to_wgmma() asm volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define begin_wgmma() asm volatile("//90a wgmma.fence.sync.aligned;" ::: "memory")
#define commit_wgmma() asm volatile("//90a wgmma.commit_group.sync.aligned;" ::: "memory")
#define wait_for_wgmma(pending) asm volatile("//90a wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory")
// The compiler cannot see when wgmma touches registers. These keep their other uses on one side of this point.
#define pin_sums(sums) asm volatile("" : SUM_OPERANDS(sums) :: "memory")
#define pin_fragment(a) asm volatile("" : "+r"((a)[0]), "+r"((a)[1]), "+r"((a)[2]), "+r"((a)[3]) :: "memory")
{% endif %}
