INLINE {{ T }} exp_{{ T }}({{ T }} x) { return exp(x); }
