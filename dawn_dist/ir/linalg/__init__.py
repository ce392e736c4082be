"""Linalg on tensors, read as Dawn's own IR and written back."""
