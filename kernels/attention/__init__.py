"""Fused attention, with an online softmax."""
