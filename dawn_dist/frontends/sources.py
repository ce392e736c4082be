"""Where a model comes from, and all else that decides its import."""

import dataclasses
import json
import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePath
from typing import Self

from dawn_dist.errors import unknown
from dawn_dist.plan import codec
from dawn_dist.plan.model import DType

DEFAULT_FUNCTION = "build"
UNFUSED = "dawn_dist.frontends.mlir.unfused"
"""The reference for MLIR reaches most of the compiler. It is loaded by this name, so it enters only those keys."""
_AS_JSON = ("inputs", "dynamic", "uses_jax")


class Kind(StrEnum):
    HUB = "hub"
    CHECKPOINT = "checkpoint"
    PYTHON = "python"
    ONNX = "onnx"
    MLIR = "mlir"
    PT2 = "pt2"
    TRITON = "triton"
    ADDED = "added"
    """A file that another package's front end reads."""


SUFFIXES = {".onnx": Kind.ONNX, ".mlir": Kind.MLIR, ".mlirbc": Kind.MLIR, ".pt2": Kind.PT2}
SUFFIXES |= {".ttir": Kind.TRITON, ".ttgir": Kind.TRITON}


@dataclass(frozen=True)
class Input:
    """An example input that Dawn fills with values."""

    name: str
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class DynamicAxis:
    """An axis whose size may change from call to call. Axes of one `dimension` are always equal."""

    input: str
    axis: int
    dimension: str

    @property
    def symbol(self) -> str:
        """The dimension's name in a shape expression, which has Python's syntax."""
        return self.dimension + "_" * keyword.iskeyword(self.dimension)


@dataclass(frozen=True)
class Source:
    """Holds neither the model's name nor its targets, so two models with equal sources share one import."""

    kind: Kind
    location: str
    """A repository of the hub, or the absolute path of a checkpoint's folder or of a file."""
    revision: str | None = None
    architecture: str | None = None
    """The class of `transformers` that loads a checkpoint, where the user chose one."""
    function: str | None = None
    """Or the name of an added front end."""
    folder: str | None = None
    """The working folder of `function`."""
    inputs: tuple[Input, ...] = ()
    dynamic: tuple[DynamicAxis, ...] = ()
    dtype: DType | None = None
    """The half-precision type that the model is converted to."""
    file: str | None = None
    """An ONNX file in a repository of the hub."""
    examples: str | None = None
    """The absolute path of a file of example inputs."""
    uses_jax: bool = False
    """A Python file imports JAX and not PyTorch, so an import need not wait for PyTorch to load."""

    @property
    def framework(self) -> str:
        """The library that takes longest to load, of those that its import needs."""
        if self.file or self.kind in (Kind.ONNX, Kind.MLIR, Kind.TRITON):
            return "onnx" if self.file else str(self.kind)
        return "transformers" if self.kind in (Kind.HUB, Kind.CHECKPOINT) else "jax" if self.uses_jax else "torch"

    def to_options(self) -> dict[str, str]:
        given = {field.name: value for field in dataclasses.fields(self) if (value := getattr(self, field.name))}
        return {name: codec.encode(value).decode() if name in _AS_JSON else str(value) for name, value in given.items()}

    @classmethod
    def from_options(cls, options: Mapping[str, str]) -> Self:
        """Options that are no part of a source are ignored."""
        fields = {name: json.loads(value) if name in _AS_JSON else value for name, value in options.items()}
        return codec.decode(json.dumps(fields).encode(), cls)

    def misfit(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        """Why `dynamic` cannot describe example inputs of these shapes, if it cannot."""
        first: dict[str, tuple[str, int]] = {}
        for entry in self.dynamic:
            if entry.input not in shapes:
                return f"dynamic: {unknown('input', entry.input, shapes)}"
            shape = shapes[entry.input]
            if entry.axis >= len(shape):
                return f"dynamic: {entry.dimension!r} is axis {entry.axis} of {entry.input}, whose rank is {len(shape)}"
            other, size = first.setdefault(entry.dimension, (entry.input, shape[entry.axis]))
            if size != shape[entry.axis]:
                return f"dynamic: {entry.dimension!r} is {size} in {other} but {shape[entry.axis]} in {entry.input}"
        return None

    @property
    def default_name(self) -> str:
        """What the model is called when no zoo file names it."""
        path = PurePath(self.location)
        if self.kind is not Kind.PYTHON:
            return path.name if self.kind in (Kind.HUB, Kind.CHECKPOINT) else path.stem
        return path.stem if self.function in (None, DEFAULT_FUNCTION) else str(self.function)

    def __str__(self) -> str:
        if self.kind is Kind.PYTHON:
            return f"{self.location}:{self.function}"
        if self.kind is Kind.ADDED:
            return f"{self.function}:{self.location}"
        if self.kind in SUFFIXES.values():
            return self.location
        return "/".join(filter(None, (f"hf:{self.location}", self.file))) + (
            f"@{self.revision}" if self.revision else ""
        )
