"""`schedule`, `llvm` and `codegen` for a Triton kernel, and the check of an edit to one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest import mock

from dawn_dist import extras
from dawn_dist.errors import StageError
from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.overrides import TILE
from dawn_dist.plan.triton_calls import COMPILER, CONFIGURATION
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.printed import Printed
from dawn_dist.targets.triton import texts

if TYPE_CHECKING:
    from dawn_dist.targets.triton.backend import TritonBackend

_KNOBS = re.compile(r"TRITON_|MLIR_|LLVM_|AMDGCN_|NVPTX_|PTXAS_|DISABLE_(?:LLVM|PTXAS|MMA|FAST)|USE_IR_LOC|ALLOW_LHS")
"""The variables that change what Triton's compiler makes. No key holds them, so it does not see them."""
_DIAGNOSTIC = re.compile(r'^(?:\S*?(kernel|input)"?:(\d+):\d+\S* )?error: (.*)', re.MULTILINE)
_ENTRY = re.compile(rf"^define .*@{ENTRY}\((.*)\)[^()]*\{{$", re.MULTILINE)


def schedule(request: Request, blobs: Blobs) -> Parts:
    if CONFIGURATION in request.inputs:
        inputs = dict(request.inputs)
        inputs["partition.kernel"] = inputs.pop(CONFIGURATION)
        request = Request(inputs, request.target, {k: value for k, value in request.options.items() if k != TILE})
    kernel = _input(request, blobs, "partition.kernel")
    with _backend(request, kernel) as backend:
        parts = {name: blobs.put(text.encode()) for name, text in backend.schedule(kernel).items()}
    return {"ir": parts["ttgir"], **parts}


def llvm(request: Request, blobs: Blobs) -> Parts:
    ttgir = _input(request, blobs, "schedule.ir")
    with _backend(request, ttgir) as backend:
        dialect, text = backend.to_llvm_ir(ttgir)
    return {"ir": blobs.put(text.encode()), "dialect": blobs.put(dialect.encode())}


def codegen(request: Request, blobs: Blobs) -> Parts:
    llvm_ir = _input(request, blobs, "llvm.ir")
    with _backend(request, llvm_ir) as backend:
        return backend.generate(llvm_ir).stored(blobs.put)


def edit(request: Request, blobs: Blobs, text: str, original: str) -> Parts:
    """As the stage `edit`."""
    stage, written = request.options["stage"], request.inputs["edit"]
    with _backend(request, text, places="input") as backend:
        if stage == "codegen":
            return backend.assemble(text).stored(blobs.put)
        if stage == "llvm":
            before, after = (_parameters(each) for each in (original, text))
            backend.generate(text)
        else:
            (before, was_ttgir), (after, is_ttgir) = map(backend.signature, (original, text))
            if is_ttgir != was_ttgir:
                raise StageError("TTIR takes the place of --from partition, and TTGIR that of --from schedule")
    if before != after:
        raise StageError(f"the parameters of @{ENTRY} must stay {', '.join(before)}, since the plan passes those")
    return {"ir": written} | ({"ttgir": written} if stage == "schedule" else {})


def _parameters(llvm_ir: str) -> list[str]:
    found = _ENTRY.search(llvm_ir)
    plain = re.sub(r"\([^()]*\)", "", found[1]) if found else ""
    return [f"{each.split()[0]}{' byval' * ('byval' in each)}" for each in plain.split(",") if each.strip()]


def _input(request: Request, blobs: Blobs, name: str) -> str:
    if others := sorted((request.options.keys() - {COMPILER}) | (request.inputs.keys() - {name})):
        raise StageError(f"a Triton kernel takes no {others[0]}; edit its IR instead", step="customise")
    return blobs.get(request.inputs[name]).decode()


@contextmanager
def _backend(request: Request, text: str, places: str = "kernel") -> Iterator["TritonBackend"]:
    """An error's `op` is a line of `places`: a position in the `kernel`, or a line of the `input` text."""
    extras.require("triton", "a Triton kernel")
    printed = Printed()
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if _KNOBS.match(name)]:
            del os.environ[name]
        from triton.errors import TritonError

        from dawn_dist.targets.triton.backend import TritonBackend

        try:
            yield TritonBackend(request.resolved_target, texts.header(text))
        except (RuntimeError, TritonError) as error:
            # Triton prints its diagnostics, and raises only that a pass failed.
            found = _DIAGNOSTIC.search(printed.take())
            line = int(found[2]) if found and found[1] == places else None
            raise StageError(f"Triton rejects it: {found[3] if found else str(error).strip()}", op=line) from None
