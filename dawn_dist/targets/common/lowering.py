"""The steps from a scheduled kernel to the LLVM dialect that all targets share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.mlir import builder, llvm_text, modules
from dawn_dist.ir.mlir.builder import Value, create, select
from dawn_dist.ir.passes.steps import Step, function_passes, module_passes, taken
from dawn_dist.plan.binaries import ENTRY, Target
from dawn_dist.targets.common import facts, optimiser

_DESCRIPTOR = 5
"""A flat memref is passed as two pointers, an offset, a size and a stride."""
_QUIET = 1 << 22
"""The bit of a float32 that keeps it a NaN when its low half is dropped."""

TIDYING = function_passes("canonicalize", "mem2reg", "cse", "loop-invariant-code-motion", "canonicalize")
"""The end of every schedule."""


def steps(bind: Callable[[ir.Module], None], own: Sequence[Step] = (), lines: str = "LineTablesOnly") -> Sequence[Step]:
    """`own` lower the target's own ops. `bind` gives the function its calling convention."""
    return (
        *module_passes("convert-math-to-funcs"),
        Step("round-to-bfloat16", lambda module: builder.respell(module, ["arith.truncf"], _to_bfloat16)),
        *function_passes("expand-strided-metadata", "lower-affine", "arith-expand{include-bf16}", "convert-scf-to-cf"),
        *own,
        *module_passes("convert-vector-to-llvm", "convert-math-to-llvm", "finalize-memref-to-llvm"),
        *module_passes("convert-func-to-llvm", "convert-arith-to-llvm", "convert-cf-to-llvm", "convert-ub-to-llvm"),
        *module_passes("convert-index-to-llvm"),
        Step("refuse-other-dialects", _refuse_other_dialects),
        *module_passes("reconcile-unrealized-casts"),
        Step("bind-arguments", bind),
        *module_passes("canonicalize", "cse", f"ensure-debug-info-scope-on-llvm-func{{emission-kind={lines}}}"),
    )


def in_float32(halves: Sequence[str]) -> Sequence[Step]:
    """For the arithmetic on these types that the general path has left."""
    emulate = f"arith-emulate-unsupported-floats{{source-types={','.join(halves)} target-type=f32}}"
    return function_passes(emulate, "math-extend-to-supported-types{target-type=f32}")


def _to_bfloat16(_: str, element: str, single: Value) -> Value | None:
    """To the nearest, and of two to the even one. Upstream's drops the sign of a NaN, which `copysign` can see."""
    if (single.element, element) != ("f32", "bf16"):
        return None
    bits = single.cast("bitcast", "i32")
    rounded = select(single.equals(single), bits + 0x7FFF + (bits >> 16 & 1), bits | _QUIET)
    return (rounded >> 16).cast("trunci", "i16").cast("bitcast", "bf16")


def to_llvm_ir(kernel: ir.Module, target: Target) -> str:
    with taken("translate", lambda: text):
        text = llvm_text.translate(kernel.operation)
    return optimiser.optimised(text, target)


@dataclass(frozen=True)
class EntryFunction:
    """A kernel's function in the LLVM dialect, before its arguments follow the ABI."""

    function: ir.OpView
    block: ir.Block
    old: Sequence[ir.Value]

    @staticmethod
    def of(module: ir.Module) -> "EntryFunction":
        function = ir.SymbolTable(module.operation)[ENTRY]
        block = function.regions[0].blocks[0]
        entry = EntryFunction(function, block, list(block.arguments))
        if facts.TILES not in function.attributes or entry.dimensions < 0:
            raise StageError(
                f"the function @{ENTRY} needs the attribute {facts.TILES}, flat memrefs and a tile's number; "
                "start `schedule.passes` with Dawn's step that tiles the kernel, or with one-shot-bufferize"
            )
        return entry

    @property
    def buffers(self) -> int:
        """How many buffers the function takes, with the scratch memory as one."""
        return sum(str(argument.type).startswith("!llvm.ptr") for argument in self.old) // 2

    @property
    def dimensions(self) -> int:
        return len(self.old) - self.buffers * _DESCRIPTOR - 1

    def fact(self, name: str) -> str:
        if name not in self.function.attributes:
            raise StageError(f"the function @{ENTRY} needs the attribute {name}")
        return str(self.function.attributes[name].value)

    def add(self, kind: str) -> ir.Value:
        return self.block.add_argument(ir.Type.parse(kind), self.function.location)

    def bind(self, buffers: Sequence[ir.Value], dims: Sequence[ir.Value], tile: ir.Value, result: str) -> None:
        """Replaces the old arguments by these values. Those that were added remain."""
        # Nothing asks for the size of a flat memref.
        new = [value for base in buffers for value in (base, base, integer(0), integer(0), integer(1))]
        for argument, value in zip(self.old, [*new, *dims, tile], strict=True):
            argument.replace_all_uses_with(value)
        for _ in self.old:
            self.block.erase_argument(0)
        for name in ("arg_attrs", "res_attrs"):
            if name in self.function.attributes:
                del self.function.attributes[name]
        listed = ", ".join(str(argument.type) for argument in self.block.arguments)
        self.function.attributes["function_type"] = ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<{result} ({listed})>"))

    def pass_on(self, more: Mapping[str, str]) -> None:
        """The schedule's facts, and `more`, become attributes of the LLVM function."""
        attributes = self.function.attributes
        stated = {name: self.fact(name) for name in list(attributes) if name.startswith(facts.PREFIX)}
        pairs = [ir.ArrayAttr.get([ir.StringAttr.get(text) for text in pair]) for pair in {**stated, **more}.items()]
        attributes["passthrough"] = ir.ArrayAttr.get(pairs)
        attributes["no_unwind"] = ir.UnitAttr.get()
        for name in stated:
            del attributes[name]


def integer(value: int, element: str = "i64") -> ir.Value:
    attribute = builder.integer_attribute(value, element)
    return create("llvm.mlir.constant", [], [builder.type_of(element)], value=attribute).result


def _refuse_other_dialects(module: ir.Module) -> None:
    if left := modules.find(module, lambda name: not name.startswith(("llvm.", "nvvm.", "rocdl.", "builtin."))):
        raise StageError(f"{left[0].name} has no lowering to LLVM", op=modules.line(left[0].location))
