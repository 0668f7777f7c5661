// Floats of at most 8 bits. A code is a value's bits as a whole number, held in a float.
// `lowest` is the exponent of the least normal value. `largest`, `beyond` and `nan` are the codes of the largest
// value, of what overflows, and of a NaN. Where `beyond` is the sign bit alone, there is no negative zero.
{% set layout = "int mantissa, int lowest, int sign, int largest, int beyond, int nan" %}
{% set I = "int" ~ n %}
INLINE {{ T }} encode_minifloat{{ n }}({{ T }} x, {{ layout }}) {
    const int dropped = 23 - mantissa;
    const {{ T }} size = fmin(fabs(x), 0x1p20f);
    const {{ I }} bits = as_{{ I }}(size);
    const {{ I }} normal = ((bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped) - ((126 + lowest) << mantissa);
    const float least = as_float((127 + lowest) << 23);
    {{ I }} code = size < least ? convert_{{ I }}(rint(fmin(size, least) * as_float((127 + mantissa - lowest) << 23))) : normal;
    code = isnan(x) ? ({{ I }})nan : code > largest ? ({{ I }})beyond : code;
    return convert_{{ T }}(as_{{ I }}(x) < 0 && code >= (beyond == sign) ? code | sign : code);
}

INLINE {{ T }} decode_minifloat{{ n }}({{ T }} held, {{ layout }}) {
    const {{ I }} code = convert_{{ I }}(held), size = code & (sign - 1);
    {{ T }} x = size < 1 << mantissa ? convert_{{ T }}(size) * as_float((127 + lowest - mantissa) << 23)
                                     : as_{{ T }}((size + ((126 + lowest) << mantissa)) << (23 - mantissa));
    x = size <= largest ? x : size == (beyond == nan ? -1 : beyond) ? ({{ T }})INFINITY : ({{ T }})NAN;
    return code == (beyond == sign ? sign : -1) ? ({{ T }})NAN : (code & sign) != 0 ? -x : x;
}
