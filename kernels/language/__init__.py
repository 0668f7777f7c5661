"""The tensors and expressions that operators are written in."""
