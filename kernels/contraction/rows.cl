// A row of A is a series of runs, each of RUN neighbours in memory. A run's last vector overlaps the one before.
INLINE void copy_row(PARAMETERS, {{ row_type | default("float") }} *to, int batch, int m, int k0, int depth) {
    for (int run = (uint)k0 / (uint)RUN; run * RUN < k0 + depth; run++) {
        const int first = WHOLE_RUNS ? 0 : max(k0 - run * RUN, 0);
        const int end = WHOLE_RUNS ? RUN : min(k0 + depth - run * RUN, RUN);
        {{ row_type | default("float") }} *start = to + run * RUN - k0;
{% if run_width > 1 %}
        if (end - first >= {{ run_width }}) {
            for (int k = first; k < end - {{ run_width }}; k += {{ run_width }})
                vstore{{ run_width }}(load_a(batch, m, run, k), 0, start + k);
            vstore{{ run_width }}(load_a(batch, m, run, end - {{ run_width }}), 0, start + end - {{ run_width }});
        } else
{% endif %}
        for (int k = first; k < end; k++) start[k] = load_a_single(batch, m, run, k);
    }
}
