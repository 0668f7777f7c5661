// LANES work items share each row. Every reduction is one pass over it, and a last pass stores the results.
// Neighbouring work items read neighbouring memory: along a row if columns are innermost, else across rows.
{% macro vector(kind, width) %}{{ kind }}{{ width if width > 1 }}{% endmacro %}
{% macro totals(count) %}{% for i in range(count) %}, total{{ i }}{% endfor %}{% endmacro %}
#define WHOLE_COLUMNS (COLUMNS / COLUMN_WIDTH * COLUMN_WIDTH)
#define EACH_VECTOR {{ "UNROLL" if unrolled }} for (int trip = 0, column = lane * COLUMN_WIDTH; trip < TRIPS; trip++, column += LANES * COLUMN_WIDTH) \
    if (TRIPS * LANES * COLUMN_WIDTH == WHOLE_COLUMNS || column < WHOLE_COLUMNS)
#define EACH_SINGLE for (int column = WHOLE_COLUMNS + lane; column < COLUMNS; column += LANES)

KERNEL {
    BIND_POINTERS;
    const uint item = get_local_id(0);
{% if along %}
    const int lane = item % LANES, place = item / LANES, lane_stride = 1;
{% else %}
    const int lane = item / GROUP_ROWS, place = item % GROUP_ROWS, lane_stride = GROUP_ROWS;
{% endif %}
{% set shuffles = ptx and along and split.lanes <= 32 and split.lanes * split.group_rows >= 32 %}
{% for kind, _ in kinds if split.lanes > 1 %}
    LOCAL({{ vector(kind, split.row_width) }}, partials{{ loop.index0 }}, LANES * GROUP_ROWS);
{% endfor %}
    for (int step = 0; step < STEPS; step++) {
        const int wanted = ((get_group_id(0) * STEPS + step) * GROUP_ROWS + place) * ROW_WIDTH;
        if (LANES == 1 && wanted >= ROWS) return;
        const int row = min(wanted, ROWS - ROW_WIDTH);  // spare work items must reach the barriers too
{% for kind, boolean in kinds %}
{% set i = loop.index0 %}
{% set width = split.row_width * split.column_width %}
{% set combine = "combine%d_%d" % (i, split.row_width) %}

        {{ vector(kind, width) }} part{{ i }}_{{ width }} = start{{ i }}(row);
{% set part, join = "part%d_%d" % (i, width), "combine%d_%d" % (i, width) %}
{% set term = "%sterm%d(row, column%s)" % ("kept[trip] = " if keeps == i else "", i, totals(i)) %}
{% if keeps == i %}
        {{ vector(kind, width) }} kept[{{ kept_trips }}];
{% endif %}
{% if cpu %}
        {  // four chains take turns, since each step must wait for the one before
            {{ vector(kind, width) }} a = {{ part }}, b = a, c = a;
            EACH_VECTOR {
                const {{ vector(kind, width) }} next = {{ join }}({{ part }}, {{ term }});
                {{ part }} = a, a = b, b = c, c = next;
            }
            {{ part }} = {{ join }}({{ join }}({{ part }}, a), {{ join }}(b, c));
        }
{% else %}
        EACH_VECTOR {{ part }} = {{ join }}({{ part }}, {{ term }});
{% endif %}
{% for size in (8, 4, 2, 1) if size < split.column_width %}
        {{ vector(kind, size) }} part{{ i }}_{{ size }} = combine{{ i }}_{{ size }}(part{{ i }}_{{ size * 2 }}.lo, part{{ i }}_{{ size * 2 }}.hi);
{% endfor %}
        {{ vector(kind, split.row_width) }} total{{ i }} = part{{ i }}_{{ split.row_width }}{{ " & 1" if boolean and split.row_width == 1 }};
{% if ragged %}
        EACH_SINGLE total{{ i }} = {{ combine }}(total{{ i }}, term{{ i }}_single(row, column{{ totals(i) }}));
{% endif %}
{% if shuffles and kind == "float" %}
        UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
            float other;
            asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(total{{ i }}), "r"(apart));
            total{{ i }} = {{ combine }}(total{{ i }}, other);
        }
{% elif split.lanes > 1 %}
        partials{{ i }}[item] = total{{ i }};
        UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
            barrier(CLK_LOCAL_MEM_FENCE);
            if (lane < apart) partials{{ i }}[item] = {{ combine }}(partials{{ i }}[item], partials{{ i }}[item + apart * lane_stride]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        total{{ i }} = partials{{ i }}[item - lane * lane_stride];
{% endif %}
{% endfor %}

        if (wanted >= ROWS) return;
{% if spreads %}
        EACH_VECTOR finish(row, column{{ totals(kinds | length) }}{{ "" if keeps is none else ", kept[trip]" }});
{% if ragged %}
        EACH_SINGLE finish_single(row, column{{ totals(kinds | length) }});
{% endif %}
{% else %}
        if (lane == 0) finish(row, 0{{ totals(kinds | length) }});
{% endif %}
    }
}
