// Each work item owns one query, and the group shares KEYS keys and values at a time through local memory.
// The softmax is online: when a row's largest score grows, what it has summed so far is scaled down.
#define IN_REGISTERS {{ "" if cpu else "UNROLL" }}

KERNEL {
    BIND_POINTERS;
    local float4 keys[KEYS][DEPTH / 4], values[KEYS][WIDTH / 4];
    const uint item = get_local_id(0), down = (M + THREADS - 1) / THREADS;
    const int batch = get_group_id(0) / down, wanted = get_group_id(0) % down * THREADS + item, m = min(wanted, M - 1);

    float4 q[DEPTH / 4], sums[WIDTH / 4];
    IN_REGISTERS for (int d = 0; d < DEPTH / 4; d++) q[d] = load_q(batch, m, d * 4);
    IN_REGISTERS for (int e = 0; e < WIDTH / 4; e++) sums[e] = 0;
    float largest = -FLT_MAX, total = 0;

    for (int first = 0; first < LENGTH; first += KEYS) {
        barrier(CLK_LOCAL_MEM_FENCE);
        IN_REGISTERS for (uint at = item; at < KEYS * DEPTH / 4; at += THREADS)
            keys[at / (DEPTH / 4)][at % (DEPTH / 4)] = load_k(batch, min(first + (int)(at / (DEPTH / 4)), LENGTH - 1), at % (DEPTH / 4) * 4);
        IN_REGISTERS for (uint at = item; at < KEYS * WIDTH / 4; at += THREADS)
            values[at / (WIDTH / 4)][at % (WIDTH / 4)] = load_v(batch, min(first + (int)(at / (WIDTH / 4)), LENGTH - 1), at % (WIDTH / 4) * 4);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (wanted >= M) continue;

        for (int four = 0; four < KEYS && first + four < LENGTH; four += 4) {
            float scores[4], top = largest;
            UNROLL for (int j = 0; j < 4; j++) {
                float4 products = 0;
                IN_REGISTERS for (int d = 0; d < DEPTH / 4; d++) products += q[d] * keys[four + j][d];
                const int n = first + four + j;
                const float x = score(batch, m, min(n, LENGTH - 1), products.x + products.y + products.z + products.w);
                scores[j] = n < LENGTH ? x : -INFINITY;
                top = fmax(top, scores[j]);
            }
            const float shrink = exp(largest - top);
            largest = top, total *= shrink;
            UNROLL for (int j = 0; j < 4; j++) total += scores[j] = exp(scores[j] - top);
            IN_REGISTERS for (int e = 0; e < WIDTH / 4; e++) {
                sums[e] *= shrink;
                UNROLL for (int j = 0; j < 4; j++) sums[e] += scores[j] * values[four + j][e];
            }
        }
    }

    if (wanted >= M) return;
    IN_REGISTERS for (int e = 0; e < WIDTH / 4; e++)
        store4(batch, m, e * 4, epilogue4(batch, m, e * 4, ZERO_IF_EMPTY && !(total > 0) ? (float4)0 : sums[e] * (1 / total)));
}
