"""What a plugin file may add to Dawn. Importing this loads no library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dawn_dist.errors import UsageError

__all__ = ["TensorType", "decomposition", "kernel", "mlir_pass", "pattern"]

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class TensorType:
    """What a `kernel` function is given for a tensor. It prints as MLIR spells it."""

    shape: tuple[int | None, ...]
    """None for a size that may change from call to call."""
    element: str

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x'.replace('None', '?') for size in self.shape)}{self.element}>"


@dataclass(frozen=True)
class Pattern:
    name: str
    op: str
    function: Callable[[Any, Any], object]


@dataclass(frozen=True)
class Registered:
    decompositions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    kernels: dict[str, Callable[..., str]] = field(default_factory=dict)
    passes: dict[str, Callable[[Any], object]] = field(default_factory=dict)
    patterns: dict[str, list[Pattern]] = field(default_factory=dict)
    """By the name of their pass."""


REGISTERED = Registered()
"""What plugins have registered in this process."""


def decomposition(op: str) -> Callable[[F], F]:
    """The function computes the PyTorch op `op`, such as `demo::gated`, from other ops."""
    return _registering(REGISTERED.decompositions, op, "demo::gated")


def kernel(op: str) -> Callable[[F], F]:
    """The function takes the op's arguments, with a `TensorType` for each tensor, and returns MLIR.

    That is one `func.func` from the tensors to the op's results.
    """
    return _registering(REGISTERED.kernels, op, "demo::gated")


def mlir_pass(name: str) -> Callable[[F], F]:
    """The function changes the `torch_mlir.ir.Module` that it is given. It runs wherever a zoo file names it."""
    return _registering(REGISTERED.passes, name, "my-pass")


def pattern(name: str, op: str) -> Callable[[F], F]:
    """The function joins the pass `name` as a rewrite pattern for ops such as `arith.divf`, under its own name.

    It takes the op and a `PatternRewriter`, and returns whether it rewrote the op.
    """
    if not (isinstance(name, str) and isinstance(op, str)):
        raise UsageError(f"the decorator takes a pass and an op, such as 'my-pass', 'arith.divf', not {name!r}, {op!r}")

    def register(function: F) -> F:
        own = Pattern(getattr(function, "__name__", type(function).__name__), op, function)
        REGISTERED.patterns.setdefault(name, []).append(own)
        return function

    return register


def _registering(table: dict[str, Any], name: object, example: str) -> Callable[[F], F]:
    if not isinstance(name, str):
        raise UsageError(f"the decorator takes a name such as {example!r}, not {name!r}")

    def register(function: F) -> F:
        table[name] = function
        return function

    return register
