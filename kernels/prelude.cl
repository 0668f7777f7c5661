#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
{% if cpu %}
#define ROLLED _Pragma("nounroll")
// OpenCL's own prefetch does nothing on a CPU. These fill the first cache and the second, and never fault.
#define PREFETCH(address) __builtin_prefetch(address, 0, 3)
#define PREFETCH_FAR(address) __builtin_prefetch(address, 0, 2)
{% endif %}
{% set buffers = pointers | rejectattr(1, "eq", "image2d_t") | list %}
{% macro declared(kind, writes, restrict="") -%}
{% if kind == "image2d_t" %}{{ "write" if writes else "read" }}_only {{ kind }} {% else %}global {{ "" if writes else "const " }}{{ kind }} *{{ restrict }}{% endif %}
{%- endmacro %}
{% if buffers | length < pointers | length %}
// Outside an image, every channel is zero.
constant sampler_t SAMPLER = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
#define CHANNEL_OF(pixel, c) ((c) & 2 ? ((c) & 1 ? pixel.s3 : pixel.s2) : ((c) & 1 ? pixel.s1 : pixel.s0))
{% endif %}
{% for key, value in macros %}
#define {{ key }} {{ value }}
{% endfor %}

// A group of one has no neighbours to vectorise across. Without the hint, Intel's compiler spends most of a build trying.
#define VECTORISED {{ "__attribute__((vec_type_hint(float16)))" if cpu and local == (1, 1, 1) }}

// A template opens with `KERNEL { BIND_POINTERS;`. Generated functions get every argument through PARAMETERS.
#ifndef KERNEL_HEAD  // a relay has its own
#define KERNEL_HEAD kernel VECTORISED __attribute__((reqd_work_group_size({{ local | join(", ") }}))) void {{ name }}_kernel(
#define LOCAL(kind, name, count) local kind name[count]
#endif
#define KERNEL KERNEL_HEAD \
{% for pointer, kind, writes in pointers %}
    {{ declared(kind, writes, "restrict ") }}{{ pointer }}, ulong {{ pointer }}_offset{{ "" if loop.last else "," }} \
{% endfor %}
    {% for size in range(sizes) %}, int size{{ size }}{% endfor %})
#define BIND_POINTERS {% for pointer, kind, writes in buffers %}{{ pointer }} = (global {{ kind }} *)((global char *){{ pointer }} + {{ pointer }}_offset){{ "" if loop.last else ", " }}{% endfor %}

#define PARAMETERS {% for pointer, kind, writes in pointers %}{{ declared(kind, writes) }}{{ pointer }}{{ "" if loop.last else ", " }}{% endfor %}{% for size in range(sizes) %}, int size{{ size }}{% endfor %}

#define ARGUMENTS {{ pointers | map("first") | join(", ") }}{% for size in range(sizes) %}, size{{ size }}{% endfor %}

