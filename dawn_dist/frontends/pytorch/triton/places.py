"""Where a launch is in the user's code, and where its tensors are in memory."""

import traceback

import torch

from dawn_dist.frontends.deps.installed import Owner, owner


def span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    with torch._C.DisableTorchFunction():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return range(tensor.data_ptr(), tensor.data_ptr() + tensor.itemsize * (last + 1 if tensor.numel() else 0))


def users_line() -> str:
    """The innermost frame in neither Dawn, PyTorch nor Triton."""
    for frame, line in traceback.walk_stack(None):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "triton") and owner(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY):
            return f"{frame.f_code.co_filename.rpartition('site-packages/')[2]}:{line}"
    return ""
