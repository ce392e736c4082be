"""Hopper's warpgroup MMA: four warps multiply tiles that stay in shared memory, while the threads go on.

It is inline PTX, since LLVM has no intrinsic for it, and MLIR's op cannot take its left operand from registers.
"""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import builder
from dawn_dist.ir.mlir.builder import Value, create, integer_attribute
from dawn_dist.targets.common.dots import MmaAtom
from dawn_dist.targets.gpu.vendor import SharedMatrix

_SWIZZLES = {128: 1, 64: 2, 32: 3}
"""A matrix descriptor's code for the swizzle of rows of so many bytes."""


class Wgmma:
    def publish(self) -> None:
        kind, space = (
            ir.Attribute.parse(f"#nvvm.{text}") for text in ("proxy_kind<async.shared>", "shared_space<cta>")
        )
        create("nvvm.fence.proxy", kind=kind, space=space)

    def start(
        self, atom: MmaAtom, acc: Sequence[Value], operands: Sequence[tuple[SharedMatrix | Value, SharedMatrix]]
    ) -> list[Value]:
        scalars = _scalars(acc)
        count, types = len(scalars), f"{atom.accumulator}.{atom.operand}.{atom.operand}"
        opcode = f"wgmma.mma_async.sync.aligned.m{atom.m}n{2 * count}k{atom.k}.{types}"
        # Whatever fills an operand's registers must come before the fence.
        inputs = [(_words(left) if isinstance(left, Value) else [_descriptor(left)]) for left, _ in operands]
        inputs = [[*words, _descriptor(right)] for words, (_, right) in zip(inputs, operands, strict=True)]
        create("nvvm.wgmma.fence.aligned")
        for given, (left, right) in zip(inputs, operands, strict=True):
            last = count + len(given) - 1
            source = _listed(count, last) if isinstance(left, Value) else f"${count}"
            transposed = ", ".join(f"{side.transposed:d}" for side in (left, right) if isinstance(side, SharedMatrix))
            scalars = _update(
                f"{opcode} {_listed(0, count)}, {source}, ${last}, 1, 1, 1, {transposed};", scalars, given
            )
        create("nvvm.wgmma.commit.group.sync.aligned")
        return builder.regrouped(iter(scalars), acc)

    def wait(self, pending: int) -> None:
        create("nvvm.wgmma.wait.group.sync.aligned", group=integer_attribute(pending))

    def finish(self, acc: Sequence[Value]) -> list[Value]:
        """The accumulators pass through the wait, or LLVM could move their first use above it."""
        return builder.regrouped(iter(_update("wgmma.wait_group.sync.aligned 0;", _scalars(acc))), acc)


def _scalars(acc: Sequence[Value]) -> list[Value]:
    return [scalar for value in acc for scalar in builder.scalars_of(value)]


def _words(fragment: Value) -> list[Value]:
    return builder.scalars_of(Value.of(create("vector.bitcast", [fragment.raw], [builder.type_of("i32", 4)]).result))


def _listed(start: int, stop: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(start, stop)) + "}"


def _update(ptx: str, acc: Sequence[Value], inputs: Sequence[Value] = ()) -> list[Value]:
    """Inline PTX whose first operands are float32 registers that it reads and writes."""
    letters = ["=f"] * len(acc) + [{"i32": "r", "i64": "l"}[value.element] for value in inputs]
    packed = create(
        "llvm.inline_asm",
        [value.raw for value in (*inputs, *acc)],
        [ir.Type.parse(f"!llvm.struct<({', '.join(['f32'] * len(acc))})>")],
        asm_string=ir.StringAttr.get(ptx),
        constraints=ir.StringAttr.get(",".join([*letters, *map(str, range(len(acc))), "~{memory}"])),
        has_side_effects=ir.UnitAttr.get(),
    ).result
    positions = (ir.DenseI64ArrayAttr.get([number]) for number in range(len(acc)))
    return [Value.of(create("llvm.extractvalue", [packed], [acc[0].raw.type], position=p).result) for p in positions]


def _descriptor(matrix: SharedMatrix) -> Value:
    """In units of 16 bytes: the address, the distance between panels, and that between groups of eight rows."""
    start, per_unit = matrix.start, 16 // elements.itemsize(matrix.start.element)
    base = Value.of(create("memref.extract_aligned_pointer_as_index", [start.raw], [ir.IndexType.get()]).result)
    # The offset is added last, so that LLVM derives one step's descriptors from each other by constants.
    address = (base & 0x3FFFF) // 16 + builder.index(start.offset) // per_unit
    strides = matrix.panel // per_unit << 16 | 8 * matrix.pitch // per_unit << 32
    layout = _SWIZZLES[16 * matrix.pitch // per_unit] << 62 | strides
    return address.cast("index_castui", "i64") + (layout - (layout >> 63 << 64))
