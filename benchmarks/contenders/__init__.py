"""Jobs that time one library, from NumPy arrays to NumPy arrays."""
