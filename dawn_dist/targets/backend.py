"""What the stages ask of a target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from dawn_dist.plan import codec
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.model import Digest
from dawn_dist.targets.common.dots import Packing

if TYPE_CHECKING:
    from torch_mlir import ir

    from dawn_dist.ir.graph.contractions import Contraction
    from dawn_dist.ir.passes.steps import Step


@dataclass(frozen=True)
class MachineCode:
    assembly: str
    binary: bytes
    report: KernelReport

    def stored(self, put: Callable[[bytes], Digest]) -> dict[str, Digest]:
        """The parts of `codegen`."""
        parts = {"assembly": self.assembly.encode(), "binary": self.binary, "report": codec.encode(self.report)}
        return {name: put(data) for name, data in parts.items()}


class Backend(Protocol):
    """A backend's package has a module `backend` with `create(target) -> Backend`."""

    @property
    def alignment(self) -> int:
        """Bytes in the widest access that must be aligned. A kernel's text says where a view starts off that."""

    def packing(self, contraction: "Contraction") -> Packing:
        """How `partition` is to lay out the right operand, for the instruction that will multiply it."""

    def schedule(self, kernel: "ir.Module", options: Mapping[str, str]) -> "Sequence[Step]":
        """The steps that take this kernel from Linalg to loops over tiles.

        The option `tile` is the user's. With `path = "general"`, a kernel of any class takes the general path.
        """

    def to_llvm_dialect(self) -> "Sequence[Step]": ...

    def to_llvm_ir(self, kernel: "ir.Module") -> str:
        """Optimised LLVM IR, from the LLVM dialect."""

    def generate(self, llvm_ir: str) -> MachineCode: ...

    def assemble(self, assembly: str, llvm_ir: str) -> MachineCode:
        """From an edited copy of what `generate` made of `llvm_ir`."""


@runtime_checkable
class Tunable(Protocol):
    """A backend for which `--tune` has something to try."""

    def candidates(self, kernel: "ir.Module", sizes: Mapping[str, int]) -> Sequence[str]:
        """Values of the option `tile`, other than the default, that may be faster where the symbols have `sizes`."""
