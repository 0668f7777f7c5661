// A line is scanned from start to end. A work item takes STEPS vectors of neighbouring lines, or LANES of them
// share one: then each takes ITEMS elements of a tile, and they scan their totals in local memory.
KERNEL {
    BIND_POINTERS;
{% if not shared %}
    const int first = get_global_id(0) * STEPS * WIDTH;
    for (int line = first; line < min(first + STEPS * WIDTH, LINES); line += WIDTH) {
        VALUE total = start(line);
        for (int at = 0; at < LENGTH; at++) {
            total = combine(total, term(line, at));
            store{{ width }}(line, at, epilogue{{ width }}(line, at, total));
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
