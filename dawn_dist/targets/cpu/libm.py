"""Calls to the C library, one lane at a time, for the maths functions that Dawn has no vector form of."""

from torch_mlir import ir

from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.builder import Value, create
from dawn_dist.ir.passes.float32_maths import LIBM
from dawn_dist.targets.common.facts import SCHEDULE, VECTORIZED


def call_libm(module: ir.Module) -> None:
    declared: set[str] = set()
    for op in modules.find(module, LIBM.__contains__):
        operands = [Value.of(operand) for operand in op.operands]
        element, suffix = ("f64", "") if operands[0].element == "f64" else ("f32", "f")
        name, kind = LIBM[op.name] + suffix, builder.type_of(element)
        if name not in declared:
            declared.add(name)
            signature = ir.TypeAttr.get(ir.FunctionType.get([kind] * len(operands), [kind]))
            with ir.InsertionPoint(module.body):
                private = ir.StringAttr.get("private")
                create(
                    "func.func",
                    regions=1,
                    sym_name=ir.StringAttr.get(name),
                    sym_visibility=private,
                    function_type=signature,
                )

        def call(*arguments: Value, name: str = name, kind: ir.Type = kind) -> Value:
            callee = ir.FlatSymbolRefAttr.get(name)
            return Value.of(create("func.call", [argument.raw for argument in arguments], [kind], callee=callee).result)

        with ir.InsertionPoint(op), op.location:
            result = builder.map_lanes(call, *(operand.to_float(element) for operand in operands))
            modules.replace(op, result.to_float(operands[0].element).raw)
    if declared:
        facts = modules.main_function(module).attributes
        facts[VECTORIZED] = ir.StringAttr.get("false")
        facts[SCHEDULE] = ir.StringAttr.get(
            f"{facts[SCHEDULE].value}, calling {', '.join(sorted(declared))} for each element"
        )
