"""Cuts a function on tensors down to a stretch of its ops, for `dawn repro`.

The options `first` and `last` count the ops that take a tensor. What those need from before becomes an argument if it
was computed from the function's own, and else stays. What nothing in the stretch uses becomes a result.
"""

from torch_mlir import ir

from dawn_dist.errors import StageError
from dawn_dist.ir.graph import elements
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import retyping
from dawn_dist.plan import codec
from dawn_dist.plan.model import Signature, TensorSpec
from dawn_dist.stages.contract import Blobs, Parts, Request


def run(request: Request, blobs: Blobs) -> Parts:
    """With no options, it only gives the `count` of those ops. Linalg of static shapes also gets a `signature`."""
    with modules.context():
        module = modules.parse(blobs.get(request.inputs["ir"]))
        function = modules.main_function(module)
        block = function.regions[0].blocks[0]
        *body, end = (op.operation for op in block.operations)
        working = [op for op in body if any(_is_tensor(value) for value in _operands(op))]
        if not request.options:
            return {"count": str(len(working))}
        kept = working[int(request.options["first"]) : int(request.options["last"]) + 1]
        used = {value for op in kept for value in _operands(op)}
        results = [result for op in kept for result in op.results if _is_tensor(result) and result not in used]
        with ir.InsertionPoint(end), end.location:
            ir.Operation.create("func.return", operands=results)
        end.erase()
        _drop_the_rest(block, body, set(kept), set(working))
        kinds = [argument.type for argument in block.arguments], [result.type for result in results]
        retyping.restate(function)
        for name in {"arg_attrs", "res_attrs"}.intersection(function.attributes):
            del function.attributes[name]
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise modules.failure(error, "cut") from None
        parts = {"ir": blobs.put(modules.text(module).encode())}
        return parts | (
            {"signature": blobs.put(codec.encode(_signature(*kinds)))} if "signature" in request.inputs else {}
        )


def _drop_the_rest(
    block: ir.Block, body: list[ir.Operation], kept: set[ir.Operation], working: set[ir.Operation]
) -> None:
    derived = set(block.arguments)
    for op in body:
        if op in working and not derived.isdisjoint(_operands(op)):
            derived.update(op.results)
    for op in reversed(body):
        for result in op.results:
            if op not in kept and result in derived and _is_tensor(result) and any(result.uses):
                result.replace_all_uses_with(block.add_argument(result.type, op.location))
        if op not in kept and not any(any(result.uses) for result in op.results):
            op.erase()
    for number in reversed(range(len(block.arguments))):
        if not any(block.arguments[number].uses):
            block.erase_argument(number)


def _operands(op: ir.Operation) -> list[ir.Value]:
    """With those that its body takes from outside."""
    return [value for inner in modules.find(op, bool) for value in inner.operands]


def _is_tensor(value: ir.Value) -> bool:
    return "tensor" in str(value.type)


def _signature(inputs: list[ir.Type], outputs: list[ir.Type]) -> Signature:
    def spec(name: str, kind: ir.Type) -> TensorSpec:
        if not (isinstance(kind, ir.RankedTensorType) and kind.has_static_shape):
            raise StageError(f"{kind} has no static shape")
        return TensorSpec(name, elements.dtype(str(kind.element_type)), tuple(kind.shape))

    takes = tuple(spec(f"input{slot}", kind) for slot, kind in enumerate(inputs))
    return Signature((), takes, tuple(spec(f"output{slot}", kind) for slot, kind in enumerate(outputs)))
