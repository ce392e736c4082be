"""Which of a kernel's pointers it may write through, from its TTIR. In doubt, it may."""

from collections import defaultdict
from typing import Any

_READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "ttg.async_copy_global_to_local", "amdg.buffer_load")
_DERIVES = (
    *("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast"),
    *("tt.make_tensor_descriptor", "arith.select", "ttg.convert_layout"),
)
_CONTROL = ("scf.for", "scf.if", "scf.while")
_LEAVES = ("scf.yield", "scf.condition")


def written(module: Any) -> set[int]:
    """Places among the parameters of the kernel's function."""
    sources: defaultdict[int, set[int]] = defaultdict(set)
    pending: list[int] = []
    ends: dict[int, tuple[list[int], list[int]]] = {}
    """For each region, its arguments and what it yields."""

    def flow(givers: list[int], takers: list[int]) -> None:
        # The values that a loop carries come last, after its bounds, its counter or its condition.
        for giver, taker in zip(reversed(givers), reversed(takers), strict=False):
            sources[taker].add(giver)

    def visit(op: Any) -> None:
        name, operands = op.get_name(), [op.get_operand(n) for n in range(op.get_num_operands())]
        given, results = (
            [value.id() for value in operands],
            [op.get_result(n).id() for n in range(op.get_num_results())],
        )
        pointers = [value.id() for value in operands if any(k in str(value.get_type()) for k in ("ptr", "tensordesc"))]
        if name in _DERIVES:
            sources[results[0]].update(pointers)
        elif name in _LEAVES:
            block = op.get_block()
            arguments = [block.get_argument(n).id() for n in range(block.get_num_arguments())]
            ends[block.get_parent().id()] = arguments, given
        elif name in _CONTROL:
            regions = [ends.get(op.get_region(n).id(), ([], [])) for n in range(op.get_num_regions())]
            if name == "scf.while":
                (before, passed), (after, yielded) = regions
                edges = [(given, before), (yielded, before), (passed, after), (passed, results)]
            elif name == "scf.for":
                ((arguments, yielded),) = regions
                edges = [(given, arguments), (yielded, arguments), (arguments, results)]
            else:
                edges = [(yielded, results) for _, yielded in regions]
            for edge in edges:
                flow(*edge)
        elif name not in _READS:
            pending.extend(pointers)

    module.walk(visit)
    reached = set()
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += sources[value]
    function = module.get_function(module.get_entry_func_name())
    return {place for place in range(function.get_num_args()) if function.args(place).id() in reached}
