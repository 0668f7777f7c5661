"""Choosing kernels by measuring them, and remembering what won."""
