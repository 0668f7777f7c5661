// The columns of a head's state never meet, so a work item takes a vector of them through every step by itself.
#define EACH_ROW {{ "" if cpu else "UNROLL " }}for (int i = 0; i < DEPTH; i++)

KERNEL {
    BIND_POINTERS;
    const int head = get_global_id(0) / VECTORS, column = get_global_id(0) % VECTORS * WIDTH;
    if (head >= HEADS) return;
    const int states = STEPS * READERS;  // the row of the final state
    vector_t state[DEPTH];
    EACH_ROW state[i] = initial(head, i, column);
    for (int step = 0; step < STEPS; step++) {
        vector_t written = value(head, step, column), recalled = 0;
        EACH_ROW state[i] *= kept(head, step, i);
{% if delta %}
        EACH_ROW recalled += state[i] * key(head, step, i);
        written = (written - recalled) * rate(head, step);
{% endif %}
        EACH_ROW state[i] += written * key(head, step, i);
        if (HISTORY) EACH_ROW emit(head, states + (step + 1) * DEPTH + i, column, state[i]);
        for (int reader = 0; reader < READERS; reader++) {
            vector_t reading = 0;
            EACH_ROW reading += state[i] * query(head, step, reader, i);
            emit(head, step * READERS + reader, column, reading);
        }
    }
    EACH_ROW emit(head, states + i, column, state[i]);
}
