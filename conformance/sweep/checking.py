"""Compiles cases into one program, in this process, and holds each call of it to eager PyTorch."""

import hashlib
import importlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from conformance.sweep.cases import Case, Choice, Probe, answer, of
from dawn_dist.errors import FaultError, StageError, UnsupportedError
from dawn_dist.frontends.pytorch.precision import in_signature
from dawn_dist.plan import codec
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host
from dawn_dist.runtime.errors import InputShapeError, KernelError
from dawn_dist.runtime.program import Program
from dawn_dist.stages import import_
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES
from dawn_dist.targets.cpu.chips import CHIPS

TARGET = next(chip.target for chip in CHIPS.values() if host.why_not(chip.target) is None)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of each element of an elementwise op's result. Other ops are held to their largest element."""


class Outcome(StrEnum):
    RIGHT = "right"
    PARTLY = "partly refused"
    """Right at some dynamic sizes. At others, which eager PyTorch takes, the call is refused."""
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Verdict:
    op: str
    dtype: str
    way: str
    outcome: Outcome
    detail: str = ""


class _Blobs(dict[str, bytes]):
    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        self[digest] = bytes(data)
        return digest


class _Together(torch.nn.Module):
    def __init__(self, probes: Sequence[Probe]) -> None:
        super().__init__()
        self.probes = probes

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        return [y for probe in self.probes for y in probe.function(*(next(given) for _ in probe.example))]


def verdicts(ops: Sequence[str], choice: Choice, *, apart: bool = False) -> list[Verdict]:
    """With `apart` each case is compiled alone, which is quicker where most are refused."""
    with warnings.catch_warnings(action="ignore"):
        found = [case for op in ops for case in itertools.islice(of(op, choice), choice.most)]
        # Export traces a whole program symbolically if any size is dynamic, which is slow.
        groups = ([case for case in found if (case.way == "dynamic") is dynamic] for dynamic in (False, True))
        return [verdict for group in ([[case] for case in found] if apart else groups) for verdict in check(group)]


def check(cases: Sequence[Case]) -> Iterator[Verdict]:
    """Cases that do not compile together are tried in halves."""
    for case in cases:
        if case.way == "errors":
            yield _verdict(case, *next(filter(None, map(_missing_error, case.probes)), (Outcome.RIGHT, "")))
    if not (cases := [case for case in cases if case.way != "errors"]):
        return
    probes = [probe for case in cases for probe in case.probes]
    try:
        program = _compiled(probes)
    except Exception as error:
        if len(cases) > 1:
            yield from check(cases[: len(cases) // 2])
            yield from check(cases[len(cases) // 2 :])
        else:
            yield _verdict(cases[0], Outcome.REFUSED if _is_refusal(error) else Outcome.CRASHED, str(error))
        return
    with program:
        if len(cases) > 1 and _fails_on_its_example(program, probes):
            yield from (verdict for case in cases for verdict in check([case]))
            return
        for case in cases:
            found = dict(each for probe in case.probes for each in _mismatches(program, probes, probe))
            outcome = next((each for each in reversed(Outcome) if each in found), Outcome.RIGHT)
            yield _verdict(case, outcome, found.get(outcome, ""))


def _verdict(case: Case, outcome: Outcome, detail: str) -> Verdict:
    return Verdict(case.op, case.dtype, case.way, outcome, detail.partition("\n")[0][:300])


def _is_refusal(error: Exception) -> bool:
    """By name, or by the front end. An error in one of MLIR's passes is a fault in Dawn."""
    is_early = isinstance(error, StageError) and error.step in (None, "inputs", "export", "import-graph", "reference")
    return isinstance(error, UnsupportedError) or (is_early and not isinstance(error, FaultError))


def _missing_error(probe: Probe) -> tuple[Outcome, str] | None:
    try:
        with _compiled([probe]) as program:
            _called(program, probe.example)
    except (InputShapeError, KernelError):
        return None
    except Exception as error:
        return None if _is_refusal(error) else (Outcome.CRASHED, str(error))
    return Outcome.WRONG, "no error"


def _fails_on_its_example(program: Program, probes: Sequence[Probe]) -> bool:
    try:
        _called(program, [tensor for probe in probes for tensor in probe.example])
    except (InputShapeError, KernelError):
        return True
    return False


def _stage(name: str, parts: Mapping[str, str], blobs: _Blobs) -> dict[str, str]:
    inputs = {part: digest for part, digest in parts.items() if part.partition("/")[0] in STAGES[name].reads}
    made = importlib.import_module(STAGES[name].module).run(Request(inputs, TARGET, {}), blobs)
    return {f"{name}.{part}": digest for part, digest in made.items()}


@lru_cache(maxsize=4096)
def _kernel(text: bytes) -> dict[str, bytes]:
    blobs = _Blobs()
    parts = {"partition.kernel": blobs.put(text)}
    for stage in ("schedule", "llvm", "codegen"):
        parts |= _stage(stage, parts, blobs)
    return {part: blobs[digest] for part, digest in parts.items()}


def _compiled(probes: Sequence[Probe]) -> Program:
    inputs = tuple(tensor for probe in probes for tensor in probe.example)
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size == probe.dynamic}
        for probe in probes
        for tensor in probe.example
    )
    blobs = _Blobs()
    made = import_.import_live(_Together(probes), inputs, (dynamic,) if any(dynamic) else None, blobs)  # type: ignore[arg-type]
    parts = {f"import.{part}": digest for part, digest in made.items()}
    for stage in ("linalg", "partition"):
        parts |= _stage(stage, parts, blobs)
    for kernel in codec.decode(blobs[parts["partition.plan"]], Plan).kernels:
        built = _kernel(blobs[parts[f"partition.kernel/{kernel.id}"]])
        parts |= {f"{part}/{kernel.id}": blobs.put(data) for part, data in built.items()}
    return Program(codec.decode(blobs[_stage("link", parts, blobs)["link.program"]], Linked), blobs.__getitem__)


def _called(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = program(*(tensor.to(in_signature(tensor.dtype)).numpy() for tensor in inputs))
    return [torch.from_numpy(np.array(each)) for each in (results if isinstance(results, tuple) else [results])]


def _mismatches(program: Program, probes: Sequence[Probe], probe: Probe) -> Iterator[tuple[Outcome, str]]:
    """The other probes keep their examples."""
    place = next(number for number, each in enumerate(probes) if each is probe)
    first = sum(each.results for each in probes[:place])
    for number, inputs in enumerate([probe.example, *probe.others]):
        wanted = answer(probe, inputs)
        try:
            got = _called(
                program, [tensor for each in probes for tensor in (inputs if each is probe else each.example)]
            )
        except (InputShapeError, KernelError) as error:
            if wanted is not None and number and probe.dynamic and isinstance(error, InputShapeError):
                yield Outcome.PARTLY, f"call {number}: {error}"
            elif wanted is not None:
                yield (
                    Outcome.REFUSED if isinstance(error, InputShapeError) else Outcome.WRONG,
                    f"call {number}: {error}",
                )
            continue
        if wanted is None:
            yield Outcome.WRONG, f"call {number}: no error, where eager PyTorch raises one"
            continue
        for slot, expected in enumerate(wanted):
            if mismatch := _difference(probe, inputs, slot, got[first + slot], expected):
                yield Outcome.WRONG, f"call {number}, result {slot}: {mismatch}"


def _difference(probe: Probe, inputs: Sequence[Tensor], slot: int, got: Tensor, wanted: Tensor) -> str | None:
    """A float is also right where it matches eager PyTorch in float64, from which eager's own type may stray."""
    if (got.shape, got.dtype) != (wanted.shape, in_signature(wanted.dtype)):
        return f"{got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    agrees = _agrees(got, wanted, probe.is_elementwise)
    if wanted.is_floating_point() and not agrees.all():
        has_floats = any(tensor.is_floating_point() for tensor in inputs)
        floats = inputs if has_floats else [tensor.to(wanted.dtype) for tensor in inputs]
        # PyTorch's fused attention gives zeros for some rows that have a NaN.
        with sdpa_kernel(SDPBackend.MATH):
            exact = answer(probe, [tensor.double() if tensor.is_floating_point() else tensor for tensor in floats])
        if exact is not None and exact[slot].shape == wanted.shape:
            agrees |= _agrees(got, exact[slot].to(wanted.dtype), probe.is_elementwise)
        if probe.scipy:
            agrees |= _agrees(got, probe.scipy(*inputs).to(wanted.dtype), by_element=True)
    if agrees.all():
        return None
    at = tuple((~agrees).nonzero()[0].tolist())
    shown = []
    with suppress(RuntimeError):
        shown = [t.expand(got.shape)[at].item() for t in inputs if probe.is_elementwise]
    return f"{int((~agrees).sum())} differ; at {list(at)}, from {shown}, {got[at].item()}, not {wanted[at].item()}"


def _agrees(got: Tensor, wanted: Tensor, by_element: bool) -> Tensor:
    if not wanted.is_floating_point():
        return torch.as_tensor(got.numpy() == wanted.numpy())
    tolerance, finite = TOLERANCES[wanted.dtype], wanted.double().nan_to_num(0, 0, 0).abs()
    # A result near zero may be the difference of terms near 1.
    scale = 0.01 if by_element or not finite.numel() else max(float(finite.max()), 0.01)
    return torch.isclose(got.double(), wanted.double(), tolerance, tolerance * scale, equal_nan=True)
