// A group walks one row of boxes from the best down. For each box that stays, its lanes strike out the later ones
// that it overlaps, so there is one barrier for each box kept.
KERNEL {
    BIND_POINTERS;
    const int row = get_group_id(0), lane = get_local_id(0);
    global int *stays = RESULT + row * COUNT;
    for (int box = lane; box < COUNT; box += LANES) stays[box] = eligible(row, box);
    barrier(CLK_GLOBAL_MEM_FENCE);

    int best = 0;
    for (long kept = 0; kept < most(row); kept++, best++) {
        while (best < COUNT && !stays[best]) best++;
        if (best == COUNT) break;
        int box = best + 1 + lane;
{% if width > 1 %}
        for (; box + {{ width }} <= COUNT && eligible(row, box); box += {{ width }})
            vstore{{ width }}(vload{{ width }}(0, stays + box) & ~overlap{{ width }}(row, best, box), 0, stays + box);
{% endif %}
        for (; box < COUNT && eligible(row, box); box += LANES)
            if (stays[box] && overlap1(row, best, box)) stays[box] = 0;
        barrier(CLK_GLOBAL_MEM_FENCE);
    }
    for (int box = best + lane; box < COUNT; box += LANES) stays[box] = 0;
}
