"""Triton's compiler, for the kernels that a model brings. Only a model that has some loads this."""
