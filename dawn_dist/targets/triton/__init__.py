"""Triton's compiler, for the kernels that a model brings. Only `backend` and `passes` import Triton."""
