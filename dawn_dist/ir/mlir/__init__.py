"""Typed builders over MLIR's Python bindings, and its text."""
