// Unpacks several layers' weights. Each has a range of groups, and each work item takes one vector of it.
KERNEL {
    BIND_POINTERS;
    const uint item = get_global_id(0);
{% for first, vectors, width in layers %}
    if (item - {{ first }}u < {{ vectors }}u) unpack{{ loop.index0 }}((item - {{ first }}u) * {{ width }});
{% endfor %}
}
