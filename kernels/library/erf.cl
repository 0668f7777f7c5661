INLINE {{ T }} erf_{{ T }}({{ T }} x) { return erf(x); }
