// Pooling and depthwise convolution on a CPU. A work item makes one line of the output, STRIP neighbours at a time,
// so that each vector it loads serves several windows. A last strip or vector overlaps the one before it.

KERNEL {
    BIND_POINTERS;
    const int line = get_group_id(0);
    for (int strip = 0; strip < LENGTH; strip += STRIP) for (int channel = 0; channel < CHANNELS; channel += WIDTH) {
        const int x = min(strip, LENGTH - STRIP), c = CHANNELS % WIDTH ? min(channel, CHANNELS - WIDTH) : channel;
        vector_t totals[STRIP];
        UNROLL for (int i = 0; i < STRIP; i++) totals[i] = start(line);
        ROLLED for (int row = 0; row < WINDOW_ROWS; row++) {
            if (!is_inside(line, row)) continue;
{% for column, uses in columns %}
            const vector_t value{{ column }} = load{{ column }}(line, row, x, c);
{% for i, tap in uses %}
            totals[{{ i }}] = {{ "totals[%d] + value%d * weight(row, %d, c)" % (i, column, tap) if weighted else "combine(totals[%d], value%d)" % (i, column) }};
{% endfor %}
{% endfor %}
        }
        UNROLL for (int i = 0; i < STRIP; i++) store{{ width }}(line, x + i, c, epilogue{{ width }}(line, x + i, c, totals[i]));
    }
}
