// Half precision is only ever stored, so no device needs cl_khr_fp16. `aligned` is always a literal.
{% if ptx and width > 1 %}
{% set words = "uint" ~ (width // 2 if width > 2 else "") %}
// NVIDIA splits vload_half and vstore_half into 2-byte accesses, so whole words are moved and converted here.
INLINE {{ T }} load_half{{ n }}(global const ushort *from, int wanted, int aligned) {
    {{ words }} words = !wanted ? ({{ words }})0 : aligned ? *(global const {{ words }} *)from : as_{{ words }}(vload{{ n }}(0, from));
    float values[{{ width }}];
{% for i in range(width // 2) %}
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values[{{ 2 * i }}]), "=f"(values[{{ 2 * i + 1 }}]) : "r"(words{{ ".s%x" % i if width > 2 }}));
{% endfor %}
    return ({{ T }})({% for i in range(width) %}values[{{ i }}]{{ "" if loop.last else ", " }}{% endfor %});
}

INLINE void store_half{{ n }}(global ushort *to, {{ T }} x, int aligned) {
    uint pairs[{{ width // 2 }}];
{% for i in range(width // 2) %}
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pairs[{{ i }}]) : "f"(x.s{{ "%x" % (2 * i) }}), "f"(x.s{{ "%x" % (2 * i + 1) }}));
{% endfor %}
    {{ words }} words = ({{ words }})({% for i in range(width // 2) %}pairs[{{ i }}]{{ "" if loop.last else ", " }}{% endfor %});
    if (aligned) *(global {{ words }} *)to = words;
    else vstore{{ n }}(as_ushort{{ n }}(words), 0, to);
}
{% elif cpu and width > 1 %}
// PoCL takes the pointer of a vector of halves to be aligned to the vector, so bits are moved and converted apart.
INLINE {{ T }} load_half{{ n }}(global const ushort *from, int wanted, int aligned) {
    const ushort{{ n }} bits = wanted ? vload{{ n }}(0, from) : (ushort{{ n }})0;
    return vload_half{{ n }}(0, (private const half *)&bits);
}

INLINE void store_half{{ n }}(global ushort *to, {{ T }} x, int aligned) {
    ushort{{ n }} bits;
    vstore_half{{ n }}(x, 0, (private half *)&bits);
    vstore{{ n }}(bits, 0, to);
}
{% else %}
INLINE {{ T }} load_half{{ n }}(global const ushort *from, int wanted, int aligned) {
    return wanted ? vload_half{{ n }}(0, (global const half *)from) : ({{ T }})0;
}

INLINE void store_half{{ n }}(global ushort *to, {{ T }} x, int aligned) { vstore_half{{ n }}(x, 0, (global half *)to); }
{% endif %}

INLINE int overflows{{ n }}({{ T }} x) {
{% if width == 1 %}
    return fabs(x) >= 65520.0f;
{% elif cpu %}
    // PoCL's `any` goes lane by lane.
    const char{{ n }} over = convert_char{{ n }}(fabs(x) >= 65520.0f);
    return {{ {2: "as_short(over)", 4: "as_int(over)", 8: "as_long(over)", 16: "as_long(over.lo | over.hi)"}[width] }} != 0;
{% else %}
    float largest = fabs(x.s0);
{% for i in range(1, width) %}
    largest = fmax(largest, fabs(x.s{{ "%x" % i }}));
{% endfor %}
    return largest >= 65520.0f;
{% endif %}
}
