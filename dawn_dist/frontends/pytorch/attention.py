"""Attention whose lengths depend on data.

PyTorch's choice of a fused kernel asks whether a length is 0, which tracing cannot say. Its plain backend does not ask.
That one lays its result out otherwise, which a `view` can tell, so only the models that need it are traced with it.
"""

import traceback
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default

T = TypeVar("T")


def at_any_length(trace: Callable[[], T]) -> T:
    try:
        return trace()
    except GuardOnDataDependentSymNode as error:
        if not any(frame.f_locals.get("self") is ATTENTION for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
    with sdpa_kernel(SDPBackend.MATH):
        return trace()
