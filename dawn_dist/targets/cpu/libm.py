"""Calls to the C library, one lane at a time, for the maths functions that Dawn has no vector form of."""

from functools import partial

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.ir.passes.float32_maths import LIBM, computed
from dawn_dist.targets.common.facts import SCHEDULE, VECTORIZED


def call_libm(module: ir.Module) -> None:
    declared: set[str] = set()

    def spell(op: str, result: str, *operands: Value) -> Value:
        element, suffix = ("f64", "") if result == "f64" else ("f32", "f")
        name, kind = LIBM[op] + suffix, builder.type_of(element)
        if name not in declared:
            declared.add(name)
            with ir.InsertionPoint(module.body), ir.Location.unknown():
                builder.function(name, [kind] * len(operands), [kind], sym_visibility=ir.StringAttr.get("private"))

        def call(*arguments: Value) -> Value:
            callee = ir.FlatSymbolRefAttr.get(name)
            return Value.of(create("func.call", [argument.raw for argument in arguments], [kind], callee=callee).result)

        return computed(partial(builder.map_lanes, call), element, *operands)

    builder.respell(module, LIBM, spell)
    if declared:
        facts = modules.main_function(module).attributes
        facts[VECTORIZED] = ir.StringAttr.get("false")
        facts[SCHEDULE] = ir.StringAttr.get(
            f"{facts[SCHEDULE].value}, calling {', '.join(sorted(declared))} for each element"
        )
