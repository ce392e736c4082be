"""Kernels compiled again with other tiles, and programs timed."""
