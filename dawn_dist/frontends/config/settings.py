"""The keys of a model in a zoo file, each with the reader of its value. docs/zoo.schema.json describes the same."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dawn_dist import quantities
from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import custom, notation
from dawn_dist.frontends.config.checks import MistakeError, at, expect, under
from dawn_dist.frontends.sources import DynamicAxis, Input
from dawn_dist.plan import measured
from dawn_dist.plan.model import DType
from dawn_dist.targets import registry

STAGE_NAMES = ("import", "linalg", "partition", "schedule", "llvm", "codegen", "link", "verify")
"""The pipeline's stages, repeated because this layer cannot import it."""
_PRECISIONS = (DType.F32, DType.F16, DType.BF16)


def targets(value: object) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else expect(value, list, 'a list such as ["cpu"]')
    if not names:
        raise UsageError('the list is empty; name a target, as in ["cpu"]')
    return tuple(dict.fromkeys(registry.check(expect(name, str, "a target's name in quotes")) for name in names))


def tolerance(value: object) -> float:
    number = value
    with suppress(ValueError):
        number = float(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number <= sys.float_info.max:
        raise UsageError(f"expected a number above 0 such as 1e-3, found {number!r}")
    return float(number)


def halves(value: object) -> dict[str, DType]:
    """The half-precision type of each kind of target. A kind that stays in float32 is left out."""
    chosen: dict[str, DType] = {}
    for written, name in (value if isinstance(value, dict) else dict.fromkeys(registry.KINDS, value)).items():
        if (kind := written.lower()) not in registry.KINDS:
            raise MistakeError(unknown("kind of target", written, registry.KINDS, list_all=True), written)
        if kind in chosen:
            raise MistakeError(f"{kind} is given twice", written)
        with at("", written):
            text = expect(name, str, 'a type such as "f16"')
            if (dtype := notation.find_dtype(text)) not in _PRECISIONS:
                raise UsageError(unknown("type", text, map(str, _PRECISIONS), list_all=True))
        chosen[kind] = dtype
    return {kind: dtype for kind, dtype in chosen.items() if dtype.is_half}


def _inputs(value: object) -> tuple[Input, ...]:
    inputs = []
    for name, written in expect(value, dict, 'a table such as { input_ids = "1x128xi64" }').items():
        with under(name):
            inputs.append(notation.parse_input(name, _input_text(written)))
    return tuple(sorted(inputs, key=lambda spec: spec.name))


def _input_text(value: object) -> str:
    """From `[1, 128, "i64"]` or `{ shape = [1, 128], dtype = "i64" }`."""
    if isinstance(value, dict):
        if extra := sorted(value.keys() - {"shape", "dtype"}):
            quoting = "" if len(value) > len(extra) else '; a name with a dot needs quotes: "a.b" = "1x4xf32"'
            raise MistakeError(unknown("key", extra[0], ("shape", "dtype")) + quoting, extra[0])
        sizes = expect(value.get("shape"), list, "`shape` with a list such as [1, 128]")
        value = [*sizes, value["dtype"]] if "dtype" in value else sizes
    if not isinstance(value, list):
        return str(expect(value, str, 'a string such as "1x128xi64", or a list such as [1, 128, "i64"]'))
    if not value or not isinstance(value[-1], str):
        raise UsageError('the shape has no element type; end the list with one, as in [1, 128, "i64"] or [1, 8, "f32"]')
    if not all(type(size) is int and size >= 0 for size in value[:-1]):
        raise UsageError("give each size as a whole number, and name those that vary in `dynamic`")
    return "x".join(map(str, value))


def _examples(value: object) -> str:
    text: str = expect(value, str, 'a file\'s name such as "inputs.npz"').strip()
    if not text.endswith((".npz", ".safetensors")):
        raise UsageError(f"{text!r} is neither an .npz nor a .safetensors file")
    return text


def _dynamic(value: object) -> tuple[DynamicAxis, ...]:
    axes = []
    for name, dimensions in sorted(expect(value, dict, 'a table such as { input_ids = ["batch", "seq"] }').items()):
        with under(name):
            for axis, dimension in enumerate(expect(dimensions, list, 'a list such as ["batch", "seq"]')):
                if not (isinstance(dimension, str) and dimension.isidentifier() and dimension.isascii()):
                    raise UsageError(f'{dimension!r} is not an ASCII name such as "batch"; write "_" for a fixed size')
                if measured.is_measured(dimension):
                    raise UsageError(f"{dimension!r} is how Dawn names a size that depends on data; use another name")
                if dimension != "_":
                    axes.append(DynamicAxis(name, axis, dimension))
    return tuple(axes)


def _limits(parse: Callable[[str], float], value: object) -> dict[str, Any]:
    limits = {}
    for stage, text in (value if isinstance(value, dict) else dict.fromkeys(STAGE_NAMES, value)).items():
        with at("", stage):
            if stage not in STAGE_NAMES:
                raise UsageError(unknown("stage", stage, STAGE_NAMES))
            limits[stage] = parse(str(text))
            if not limits[stage]:
                raise UsageError(f"a limit must be above 0, not {text}")
    return limits


READERS: dict[str, Callable[[Any], Any]] = {
    "source": lambda value: expect(value, str, 'a string such as "hf:org/name"').strip(),
    "architecture": lambda value: expect(value, str, 'a class\'s name such as "BertForMaskedLM"').strip(),
    "inputs": _inputs,
    "examples": _examples,
    "dynamic": _dynamic,
    "targets": targets,
    "tolerance": tolerance,
    "dtype": halves,
    "tile": custom.tile,
    # These name files, so they are read where the zoo's folder is known.
    "plugins": lambda value: value,
    "custom": lambda value: value,
    "time_limit": partial(_limits, quantities.parse_seconds),
    "memory_limit": partial(_limits, quantities.parse_bytes),
}
