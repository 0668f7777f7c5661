// Pooling and depthwise convolution. Outputs are made STRIP neighbours at a time, so that each vector loaded serves
// several windows. A work item has a whole line of the output on a CPU, and one strip of one vector on a GPU.
// A last strip or vector overlaps the one before it.
{% from "strip.cl" import add_window_row %}

KERNEL {
    BIND_POINTERS;
{% if cpu %}
    const int line = get_group_id(0);
    for (int strip = 0; strip < LENGTH; strip += STRIP) for (int channel = 0; channel < CHANNELS; channel += WIDTH) {
{% elif not flat %}
    const int channel = get_global_id(0) * WIDTH, strip = get_global_id(1) * STRIP, line = get_global_id(2);
    if (channel < CHANNELS && strip < LENGTH && line < LINES) {
{% else %}
    const uint item = get_global_id(0), vectors = CHANNELS / WIDTH, strips = (LENGTH + STRIP - 1) / STRIP;
    const int line = item / vectors / strips, strip = item / vectors % strips * STRIP, channel = item % vectors * WIDTH;
    if (line < LINES) {
{% endif %}
        const int x = min(strip, LENGTH - STRIP), c = CHANNELS % WIDTH ? min(channel, CHANNELS - WIDTH) : channel;
        vector_t totals[STRIP];
        UNROLL for (int i = 0; i < STRIP; i++) totals[i] = start(line);
        {{ "ROLLED" if cpu else "UNROLL" }} for (int row = 0; row < WINDOW_ROWS; row++) {
            if (!is_inside(line, row)) continue;
{{ add_window_row(columns, weighted, "load%d(line, row, x, c)") }}
        }
        UNROLL for (int i = 0; i < STRIP; i++) if ({{ 1 if cpu else "LENGTH % STRIP == 0 || x + i >= strip" }})
            store{{ width }}(line, x + i, c, epilogue{{ width }}(line, x + i, c, totals[i]));
    }
}
