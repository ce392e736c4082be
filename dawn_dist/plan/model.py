"""What `import` learns about a model, apart from its IR."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import Size, product

Digest: TypeAlias = str
"""The SHA-256 of a blob, in hexadecimal."""


class DType(StrEnum):
    """An element type. Tensors are stored little-endian, and a bool is a byte that holds 0 or 1."""

    BOOL = "bool"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"

    @property
    def itemsize(self) -> int:
        return 1 if self is DType.BOOL else int(self.lstrip("bfiu")) // 8

    @property
    def is_float(self) -> bool:
        return "f" in self

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def long_name(self) -> str:
        """The name that numpy and PyTorch use."""
        kind = self.rstrip("0123456789")
        return {"bool": "bool", "u": "uint", "i": "int", "f": "float", "bf": "bfloat"}[kind] + self.removeprefix(kind)


@dataclass(frozen=True)
class TensorSpec:
    """A row-major tensor in a program's signature."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Dimension:
    """A symbol in a model's shapes. Some input's size is `a * symbol + b`, which gives its value at each call."""

    name: str
    example: int
    minimum: int = 1
    maximum: int | None = None


@dataclass(frozen=True)
class Constraint:
    """What the model's code asserts about sizes. A call is refused unless `holds` is not zero."""

    holds: Size
    message: str
    op: int | None = None

    def allows(self, values: Mapping[str, Size]) -> bool:
        return shapes.allows(self.holds, values)


@dataclass(frozen=True)
class Signature:
    """The model's function takes the weights and then the inputs."""

    weights: tuple[TensorSpec, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    dimensions: tuple[Dimension, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    """Those that export found. The plan has these, and those that lowering adds."""
    state: tuple[int, ...] = ()
    """The weights that the model changes. They are also its last inputs, and their new values its last outputs."""

    @property
    def example_sizes(self) -> dict[str, int]:
        """Each dimension's value in the example inputs."""
        return {dimension.name: dimension.example for dimension in self.dimensions}


@dataclass(frozen=True)
class Op:
    """One op of the imported model. In its IR, the location `"op":7:0` means the op with id 7."""

    id: int
    name: str
    kind: str
    """The framework's name for what it does, such as `aten.mm.default`."""
    module: str
    source: str
    """`file:line` in the model's code, or empty."""
    shapes: tuple[tuple[Size, ...], ...]
    part_of: str = ""
    """The function that the model called, such as `group_norm`, where the front end decomposes such calls."""
    launched_by: int | None = None
    """For an op inside a Triton kernel, the op that launches it."""

    def describe(self) -> str:
        where = ", ".join(filter(None, (self.module, self.source)))
        return f"{self.kind} (op {self.id}{', ' if where else ''}{where})"


@dataclass(frozen=True)
class OpTable:
    ops: tuple[Op, ...]
    """In program order. Ids count from 1, since line 0 of a line table means no line."""

    def __getitem__(self, op_id: int) -> Op:
        return self.ops[op_id - 1]


@dataclass(frozen=True)
class Weights:
    """One blob of raw row-major bytes for each weight of the signature."""

    blobs: tuple[Digest, ...]


@dataclass(frozen=True)
class StoredTensor:
    """Raw row-major bytes in a blob."""

    dtype: DType
    shape: tuple[int, ...]
    blob: Digest


@dataclass(frozen=True)
class Trial:
    """Inputs on which both a program and the source framework are held against the exact answer."""

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    """The exact answer."""
    own_errors: tuple[float | None, ...]
    """The framework's largest absolute error in each output, or how many of its integers differ. None where no number
    says it."""


@dataclass(frozen=True)
class Example:
    """Inputs, and what the source framework answered."""

    inputs: tuple[StoredTensor, ...]
    outputs: tuple[StoredTensor, ...]
    """For a model in half precision, the answer in float32."""
    own_errors: tuple[float | None, ...] = ()
    """For such a model, how far the framework's own half-precision answer is from each output, as a share of its
    largest magnitude. None where no number says it, as after an overflow."""
    trials: tuple[Trial, ...] = ()
    """Where rounding alone may exceed the tolerance: these inputs, and then others near them. They decide for an output
    that misses `outputs`, or whose error is a matter of luck."""


OWN_LOWERING = "the unfused general path"
"""The `framework` of a reference that Dawn computed itself. It can fail a program, and cannot verify one."""


@dataclass(frozen=True)
class Reference:
    examples: tuple[Example, ...]
    """The first is the one that latency is measured on."""
    framework: str
    """What answered, such as `torch 2.13.0`."""
    dtype: DType = DType.F32
    """The narrowest floating type that the model computes in."""

    def blobs(self) -> list[Digest]:
        cases: list[Example | Trial] = [*self.examples, *(trial for each in self.examples for trial in each.trials)]
        return [tensor.blob for case in cases for tensor in (*case.inputs, *case.outputs)]
