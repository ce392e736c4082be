"""Dawn compiles zoos of ML models through MLIR and LLVM, and keeps every stage's IR.

Importing this loads no library, and `load` needs only numpy, llvmlite and, for a GPU, its driver's bindings.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from dawn_dist.errors import CompileError, DawnError, UsageError

if TYPE_CHECKING:
    from dawn_dist.runtime.program import Program

__version__ = "0.1.0"
__all__ = ["CompileError", "DawnError", "UsageError", "compile", "load"]


def compile(  # noqa: A001
    model: Any,
    example_inputs: Any = None,
    target: str = "cpu",
    store: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    verify: bool = True,
    tune: bool = False,
) -> Program:
    """Compiles one model and returns its program, loaded, or raises `CompileError`.

    `model` is a PyTorch module, an `ExportedProgram`, a jitted JAX function, or a source as on the command line.
    `dynamic_shapes` is that of `torch.export`.

    With a `store`, stages are cached there and the `dawn` commands can read the run; without
    one, nothing is kept. With `verify`, the program must first match the model on the example inputs.
    With `tune`, each contraction's tile is chosen by timing it here, unless the store has that result already.
    """
    from dawn_dist.extras import needing_compiler

    with needing_compiler():
        from dawn_dist.api.compiling import compile_one

    return compile_one(model, example_inputs, target, store, dynamic_shapes, verify, tune)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: int | None = None,
    outputs_on_device: bool = False,
) -> Program:
    """Loads what `dawn export` wrote. A program is machine code: load only what you would run.

    `threads` is for a CPU. On a GPU, `device` is its number, and `outputs_on_device` leaves outputs there as DLPack
    arrays.
    """
    from dawn_dist.runtime import archive

    return archive.load(path, threads=threads, device=device, outputs_on_device=outputs_on_device)
