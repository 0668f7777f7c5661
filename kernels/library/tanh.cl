INLINE {{ T }} tanh_{{ T }}({{ T }} x) { return tanh(x); }
