// A window over one channel at a time, with vectors that run along a line. A work item copies the input of a patch of
// BAND x SEGMENT outputs to private memory, padding included, so that no tap needs a guard.
// A last segment or vector overlaps the one before it.
#define PATCH_LINES(lines) (((lines) - 1) * STRIDE + (WINDOW_ROWS - 1) * DILATION + 1)
#define PATCH_LENGTH(length) ((length) * STEP + (TAPS - 1) * GAP)
#define EACH_LINE UNROLL for (int i = 0; i < TOGETHER; i++)

INLINE vector_t strided(const float *from) {
{% if step == 1 %}
    return vload{{ width }}(0, from);
{% elif step == 2 %}
    return (vector_t)(vload{{ width }}(0, from).even, vload{{ width }}(1, from).even);
{% else %}
    return (vector_t)({% for lane in range(width) %}from[{{ lane * step }}]{{ "" if loop.last else ", " }}{% endfor %});
{% endif %}
}

KERNEL {
    BIND_POINTERS;
    float patch[PATCH_LINES(BAND)][(PATCH_LENGTH(SEGMENT) + WIDTH - 1) / WIDTH * WIDTH] __attribute__((aligned(64)));
    const uint item = get_group_id(0), place = item / CHANNELS;
    const uint segments = (LENGTH + SEGMENT - 1) / SEGMENT, bands = (HEIGHT + BAND - 1) / BAND;
    const int c = item % CHANNELS, image = place / segments / bands, y0 = place / segments % bands * BAND;
    const int x0 = min((int)(place % segments * SEGMENT), max(LENGTH - WIDTH, 0));
    const int height = min(BAND, HEIGHT - y0), length = min(SEGMENT, LENGTH - x0);

    const int top = y0 * STRIDE - TOP, left = x0 * STEP - LEFT, reach = PATCH_LENGTH(max(length, WIDTH));
    const int first = max(left, 0), end = min(left + reach, SOURCE_LENGTH);
    ROLLED for (int line = 0; line < PATCH_LINES((height + TOGETHER - 1) / TOGETHER * TOGETHER); line++) {
        const int y = top + line;
        float *to = patch[line];
        ROLLED for (int x = 0; x < reach; x += WIDTH) vstore{{ width }}(start(0), 0, to + x);
        if (y < 0 || y >= SOURCE_HEIGHT) continue;
        if (end - first < WIDTH) ROLLED for (int x = first; x < end; x++) to[x - left] = load1(image, y, x, c);
        else ROLLED for (int wanted = first, x = first; wanted < end; wanted += WIDTH, x = min(wanted, end - WIDTH))
            vstore{{ width }}(load{{ width }}(image, y, x, c), 0, to + (x - left));
    }

    ROLLED for (int y = 0; y < height; y += TOGETHER)
    ROLLED for (int wanted = 0, x = 0; wanted < length; wanted += WIDTH, x = min(wanted, length - WIDTH)) {
        vector_t totals[TOGETHER];
        EACH_LINE totals[i] = start(0);
        ROLLED for (int row = 0; row < WINDOW_ROWS; row++) {{ "UNROLL" if few_taps else "ROLLED" }} for (int tap = 0; tap < TAPS; tap++) EACH_LINE {
            const vector_t value = strided(patch[(y + i) * STRIDE + row * DILATION] + x * STEP + tap * GAP);
            totals[i] = {{ "totals[i] + value * weight(row, tap, c)" if weighted else "combine(totals[i], value)" }};
        }
        ROLLED for (int i = 0; i < min(TOGETHER, height - y); i++) {
            const int line = y0 + y + i;
            if (LENGTH >= WIDTH) store{{ width }}(image, line, x0 + x, c, epilogue{{ width }}(image, line, x0 + x, c, totals[i]));
            else ROLLED for (int lane = 0; lane < LENGTH; lane++)
                store1(image, line, lane, c, epilogue1(image, line, lane, c, ((float *)&totals[i])[lane]));
        }
    }
}
