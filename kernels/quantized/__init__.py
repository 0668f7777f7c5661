"""Weights that stay packed on the device: how they are quantised, laid out and read."""
