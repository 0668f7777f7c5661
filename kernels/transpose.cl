// A map whose inputs lie along one axis and whose output lies along another. It computes vectors along the first,
// and turns them in registers. The last square on either axis overlaps the one before it.
KERNEL {
    BIND_POINTERS;
    const uint item = get_group_id(0), blocks = (ALONG + BLOCK - 1) / BLOCK, spans = (ACROSS + SPAN - 1) / SPAN;
    const int row = item / spans / blocks, start = item / spans % blocks * BLOCK, left = item % spans * SPAN;
    for (int across = left; across < min(left + SPAN, ACROSS); across += SIDE) for (int along = start; along < min(start + BLOCK, ALONG); along += WIDTH) {
        const int p = min(along, ALONG - WIDTH), q = min(across, ACROSS - SIDE);
        vector_t square[SIDE];
        ROLLED for (int i = 0; i < SIDE; i++) square[i] = compute(row, p, q + i);
{% if side == width %}
        TRANSPOSE(square);
        UNROLL for (int i = 0; i < WIDTH; i++) store(row, p + i, q, square[i]);
{% else %}
{% for i in range(side) %}
        store(row, p, {{ i * width }}, (vector_t)({% for at in range(i * width, (i + 1) * width) %}square[{{ at % side }}].s{{ "%x" % (at // side) }}{{ "" if loop.last else ", " }}{% endfor %}));
{% endfor %}
{% endif %}
    }
}
