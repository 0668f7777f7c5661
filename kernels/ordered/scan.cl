// A line is scanned from start to end. A work item takes ABREAST vectors of neighbouring lines, STEPS times.
// Or LANES of them share a line: each takes ITEMS elements of a tile, and they scan their totals in local memory.
KERNEL {
    BIND_POINTERS;
{% if not shared %}
    const int first = get_global_id(0) * STEPS * ABREAST * WIDTH, end = min(first + STEPS * ABREAST * WIDTH, LINES);
    for (int left = first; left < end; left += ABREAST * WIDTH) {
        const int count = ABREAST == 1 ? 1 : min(ABREAST, (end - left) / WIDTH);
        VALUE totals[ABREAST];
        for (int i = 0; i < count; i++) totals[i] = start(left);
        for (int at = 0; at < LENGTH; at++) {
            for (int i = 0, line = left; i < count; i++, line += WIDTH) {
                totals[i] = combine(totals[i], term(line, at));
                store{{ width }}(line, at, epilogue{{ width }}(line, at, totals[i]));
            }
        }
    }
{% else %}
    local VALUE totals[LANES];
    const int lane = get_local_id(0), line = get_group_id(0);
    VALUE carried = start(line);
    for (int tile = 0; tile < LENGTH; tile += LANES * ITEMS) {
        const int first = tile + lane * ITEMS;
        VALUE own[ITEMS], total = start(line);
        UNROLL for (int i = 0; i < ITEMS; i++)
            own[i] = total = first + i < LENGTH ? combine(total, term(line, first + i)) : total;
        UNROLL for (int apart = 1; apart <= LANES; apart *= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            totals[lane] = total;
            barrier(CLK_LOCAL_MEM_FENCE);
            if (lane >= apart) total = combine(totals[lane - apart], total);
        }
        const VALUE before = lane ? combine(carried, totals[lane - 1]) : carried;
        carried = combine(carried, totals[LANES - 1]);
        UNROLL for (int i = 0; i < ITEMS; i++)
            if (first + i < LENGTH) store1(line, first + i, epilogue1(line, first + i, combine(before, own[i])));
    }
{% endif %}
}
