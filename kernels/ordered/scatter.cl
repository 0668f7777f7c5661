// Applies COUNT updates to each line of [OUTER, LENGTH, INNER]. On a CPU a work item owns BLOCK neighbouring
// lines and takes their updates in order. On a GPU it takes one update, and combines it atomically.
{% if word == "long" and not cpu %}
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
{% endif %}
INLINE void apply(PARAMETERS, int outer, int number, int inner) {
    const int at = place(outer, number, inner);
    if (at < 0) return;
{% if not result %}
    overwrite(outer, number, inner, at);
{% else %}
    const {{ kind }} value = update(outer, number, inner);
    global {{ kind }} *to = {{ result }} + (outer * LENGTH + at) * INNER + inner;
{% if cpu %}
    *to = combine(*to, value);
{% elif adds and kind == "float" and ptx %}
    asm volatile("red.global.add.f32 [%0], %1;" : : "l"(to), "f"(value) : "memory");
{% elif adds and kind == word %}
    {{ atomic }}_add(to, value);
{% else %}
    volatile global {{ word }} *bits = (volatile global {{ word }} *)to;
    {{ word }} expected, seen = {{ atomic }}_add(bits, 0);
    do {
        expected = seen;
        seen = {{ atomic }}_cmpxchg(bits, expected, as_{{ word }}(combine(as_{{ kind }}(expected), value)));
    } while (seen != expected);
{% endif %}
{% endif %}
}

KERNEL {
    BIND_POINTERS;
    const int item = get_global_id(0);
{% if cpu %}
    const int blocks = (INNER + BLOCK - 1) / BLOCK, first = item % blocks * BLOCK, end = min(first + BLOCK, INNER);
    for (int number = 0; number < COUNT; number++)
        for (int inner = first; inner < end; inner++) apply(ARGUMENTS, item / blocks, number, inner);
{% else %}
    if (item < OUTER * COUNT * INNER) apply(ARGUMENTS, item / INNER / COUNT, item / INNER % COUNT, item % INNER);
{% endif %}
}
