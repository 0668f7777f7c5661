// Kernels that show a device can do what it seems to offer. Each writes 32 to every word of `result`.

#ifndef WGMMA

kernel void proof(global float *result) { result[get_global_id(0)] = 32; }

#else

// One group of four warps multiplies 64 x 16 ones by 16 x 8 twos. The sums stay 0 if the driver drops
// the hidden instructions.
#define DESCRIPTOR(address) ((ulong)(((address) & 0x3FFFF) >> 4) | 1ul << 16 | 64ul << 32 | 1ul << 62)

kernel __attribute__((reqd_work_group_size(128, 1, 1))) void proof(global float *result) {
    local uchar memory[16384 + 1024] __attribute__((aligned(16)));
    uint shared = ((uint)(size_t)memory + 1023) & ~1023u;
    int thread = get_local_id(0);
    for (int at = thread * 4; at < 16384; at += 128 * 4)
        asm volatile("st.shared.u32 [%0], %1;" :: "r"(shared + at), "r"(at < 8192 ? 0x3C003C00u : 0x40004000u));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    barrier(CLK_LOCAL_MEM_FENCE);

    float a = 0, b = 0, c = 0, d = 0;
    asm volatile("//90a wgmma.fence.sync.aligned;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory");
    asm volatile("//90a wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d)
                 : "l"(DESCRIPTOR(shared)), "l"(DESCRIPTOR(shared + 8192)));
    asm volatile("//90a wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("//90a wgmma.wait_group.sync.aligned 0;" : "+f"(a), "+f"(b), "+f"(c), "+f"(d) :: "memory");
    result[thread] = (a + b + c + d) / 4;
}

#endif
