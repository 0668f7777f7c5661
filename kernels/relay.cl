// Runs many kernels, its legs, in one launch. The groups of all legs are numbered in order, as tickets. A group of
// the relay draws a ticket, waits until every ticket of the earlier legs is done, does the work, and draws again.
// It only ever waits for tickets that running groups hold, so it cannot deadlock, however few of them fit at once.
{% for key, value in macros %}
#define {{ key }} {{ value }}
{% endfor %}

// The kernels' own text follows, with these in place of what a launch of its own would have given each.
#define LOCAL(kind, name, count) local kind *name = (local kind *)pool; pool += ((count) * sizeof(kind) + 127) / 128 * 128
#define get_group_id(axis) group_number
#define get_num_groups(axis) group_count
#define get_global_id(axis) (group_number * LEG_THREADS + get_local_id(0))
{% if ptx %}
// Volatile, or the compiler would work out what every leg derives from this before the loop, and run out of registers.
static inline uint own_place(void) { uint place; asm volatile("mov.u32 %0, %%tid.x;" : "=r"(place)); return place; }
#define barrier(fence) asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(LEG_THREADS) : "memory")
{% else %}
static inline uint own_place(void) { return get_local_id(0); }
{% endif %}
#define get_local_id(axis) (own_place() % LEG_THREADS)
{% for leg in legs %}

#define LEG_THREADS {{ leg.threads }}
#define KERNEL_HEAD INLINE void leg{{ loop.index0 }}(local uchar *pool, uint team, uint group_number, uint group_count,
{% set number = loop.index0 %}
{% for name in leg.names %}
#define {{ name }} leg{{ number }}_{{ name }}
{% endfor %}
{{ leg.text }}
{% for name in ("LEG_THREADS", "KERNEL_HEAD") + leg.names + leg.macros %}
#undef {{ name }}
{% endfor %}
{% endfor %}
#undef barrier
#undef get_num_groups
#undef get_global_id

{% if ptx %}
#define READ(kind, to, counter) asm volatile("ld." kind ".gpu.global.u32 %0, [%1];" : "=r"(to) : "l"(counter) : "memory")
#define count_done(counter) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory")
#define prefetch_lines(from, count) asm volatile("//90a cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"((count) * LINE_BYTES))
#define UNIT(to) asm("mov.u32 %0, %%smid;" : "=r"(to))
#define pause() asm volatile("nanosleep.u32 200;")
// A value from memory that is the same in all of a warp. Only after this does the compiler know so.
#define UNIFORM(x) asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(x))
{% else %}
#define READ(kind, to, counter) to = atomic_or(counter, 0)
#define count_done(counter) atomic_inc(counter)
#define prefetch_lines(from, count)
#define UNIT(to) to = get_global_id(0) / RELAY_THREADS % UNITS
#define pause()
#define UNIFORM(x)
{% endif %}

// An acquiring read empties the unit's L1 cache, which its other group is using, so only the next leg's groups do that.
static inline void wait_for(global uint *done, uint near, uint wanted) {
    uint count;
    do READ("relaxed", count, done); while (count < near);
    do READ("acquire", count, done); while (count < wanted);
}

// Two groups on a unit halve each other's speed, so the second sits out the legs that have a unit for every ticket.
static inline uint draw(global uint *counter, local const ushort *ends, uint leg, uint is_second) {
    for (uint next; is_second;) {
        READ("relaxed", next, counter);
        if (next >= ends[MOST_LEGS + 1]) break;
        while (next >= ends[leg + 2]) leg++;
        if (ends[leg + 2] - ends[leg + 1] > UNITS) break;
        pause();
    }
    return atomic_inc(counter);
}

kernel __attribute__((reqd_work_group_size(RELAY_THREADS, 1, 1))) void relay_kernel(
    global uchar *buffer0, ulong table_offset{% for i in range(1, buffers) %}, global uchar *buffer{{ i }}{% endfor %}) {
    local uchar pool[POOL_BYTES] __attribute__((aligned(1024)));
    local ulong bases[{{ buffers + 1 }}], words[MOST_WORDS];
    local ushort ends[MOST_LEGS + 2];  // two zeros, and then the ticket after each leg's last
    local uint drawn, leg_drawn, is_second;
#define TABLE(kind, at) ((global kind *)(buffer0 + table_offset + (at)))
#define ITEM own_place()
    if (ITEM < MOST_LEGS + 2) ends[ITEM] = TABLE(ushort, ENDS_AT)[ITEM];
    if (ITEM == 0) {
        uint unit;
        UNIT(unit);
        is_second = get_num_groups(0) > UNITS && atomic_inc(TABLE(uint, ARRIVALS_AT) + unit % MOST_UNITS);
        bases[0] = 0, leg_drawn = 0;
{% for i in range(buffers) %}
        bases[{{ i + 1 }}] = (ulong)buffer{{ i }};
{% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (;;) {
        if (ITEM == 32) drawn = draw(TABLE(uint, DRAWN_AT), ends, leg_drawn, is_second);
        barrier(CLK_LOCAL_MEM_FENCE);
        uint ticket = drawn, leg = leg_drawn;
        if (ticket >= ends[MOST_LEGS + 1]) return;
        while (ticket >= ends[leg + 2]) leg++;
        const uint first = ends[leg + 1];
        uint tickets = ends[leg + 2] - first;
        ticket -= first;
        // A word is a number, or an offset in a buffer. While the earlier legs run, each ticket fetches some of the weights.
        if (ITEM < LEG_WORDS) {
            const ulong word = TABLE(ulong, WORDS_AT)[leg * LEG_WORDS + ITEM];
            const ulong value = words[ITEM] = bases[word >> 40 & 15] + (word & 0xFFFFFFFFFFul);
            const uint lines = word >> 44, from = lines * ticket / tickets, to = lines * (ticket + 1) / tickets;
            if (to > from) prefetch_lines(value + from * LINE_BYTES, to - from);
        }
        if (ITEM == RELAY_THREADS - 1 && first) wait_for(TABLE(uint, DONE_AT), ends[leg], first);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (ITEM == 0) leg_drawn = leg;

        // Where a leg has more groups than tickets, teams of its own size take them side by side, and in rounds.
        uint kind = words[0], groups = words[1], warp = ITEM / 32;
        UNIFORM(kind); UNIFORM(groups); UNIFORM(warp); UNIFORM(ticket); UNIFORM(tickets);
        do {
            switch (kind) {
{% for leg in legs %}
            case {{ loop.index0 }}: {
                const uint team = {{ "warp / %d" % (leg.threads // 32) if leg.threads < threads else 0 }}, group = ticket + team * tickets;
                {{ "if (team < %d && group < groups) " % leg.teams if leg.threads < threads }}leg{{ loop.index0 }}(pool + team * {{ leg.local_bytes }}, team, group, groups
                    {%- for i in range(leg.pointers) %}, (global void *)words[{{ 2 + i }}], 0{% endfor %}
                    {%- for i in range(leg.scalars) %}, (int)words[{{ 2 + leg.pointers + i }}]{% endfor %});
                ticket += {{ leg.teams }} * tickets;
                break;
            }
{% endfor %}
            }
            barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        } while (ticket < groups);
        if (ITEM == 0) count_done(TABLE(uint, DONE_AT));
    }
}
