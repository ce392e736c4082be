"""Reads Triton's IR, from a kernel that a PyTorch model launches or from a file."""
