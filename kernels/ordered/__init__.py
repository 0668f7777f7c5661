"""Kernels in which the order of elements matters: scans, sorts and scatters."""
