{% if cpu %}
// Intel's runtime takes thirty times as long over the cosine alone.
INLINE {{ T }} cos_{{ T }}({{ T }} x) {
    {{ T }} cosine;
    sincos(x, &cosine);
    return cosine;
}
{% else %}
INLINE {{ T }} cos_{{ T }}({{ T }} x) { return cos(x); }
{% endif %}
