"""The Triton kernels that a PyTorch model launches. Nothing here loads Triton unless the process already has."""

import sys
from contextlib import AbstractContextManager, nullcontext


def launches_captured() -> AbstractContextManager[set[str]]:
    """While a model is imported. Gives the names of what has stood in for a GPU in eager runs."""
    if "triton.runtime.jit" not in sys.modules:
        return nullcontext(set())
    from dawn_dist.frontends.pytorch.triton import capture

    return capture.captured()
