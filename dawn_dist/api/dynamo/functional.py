"""Runs a graph of AOTAutograd's as a program, on tensors of any layout."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from dawn_dist.api import compiling
from dawn_dist.api.dynamo import memory
from dawn_dist.api.dynamo.tracing import ONE_AT_A_TIME, with_origins, with_tensors_as_inputs
from dawn_dist.errors import CompileError
from dawn_dist.runtime.comparison import outputs_of

_UNWRITTEN = re.compile(r"aten::(new_)?empty")


class Compiled:
    """A program neither writes to its inputs nor returns views. It computes new tensors, and an epilogue does both."""

    def __init__(self, graph: GraphModule, written: Sequence[int], settings: Mapping[str, Any]) -> None:
        _check_strided_reads(graph.graph)
        graph, self._constants = with_tensors_as_inputs(graph)
        self._written, self._settings = written, settings
        computed = _computed(graph.graph)
        self._epilogue = _epilogue(graph, computed).forward
        self._results = [memory.TorchOutput(node.meta["val"]) for node in computed]
        self._graph = _returning(graph, computed)
        self._bound: _Bound | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        inputs = (*inputs, *self._constants)
        if self._written and memory.has_hidden_alias(inputs, self._written):
            raise CompileError(
                "the graph writes to an input that shares memory with another through numpy or DLPack, which PyTorch "
                "cannot follow; pass views of one tensor, or a clone"
            )
        if self._graph is None:
            return self._epilogue(*inputs)
        if (bound := self._bound) is None or not bound.is_current(inputs):
            # AOTAutograd watches a first call with a dispatch mode, under which export fails.
            with ONE_AT_A_TIME, torch.inference_mode(False), _disable_current_modes():
                if (bound := self._bound) is None or not bound.is_current(inputs):
                    self._bound = bound = _Bound(self._graph, self._results, inputs, self._written, self._settings)
        arrays = bound(inputs)
        return self._epilogue(
            *inputs, *[result.of(array) for result, array in zip(self._results, arrays, strict=False)]
        )


class _Bound:
    """A program, with the values of the frozen parameters in it."""

    def __init__(
        self,
        graph: GraphModule,
        results: Sequence[memory.TorchOutput],
        inputs: Sequence[torch.Tensor],
        written: Sequence[int],
        settings: Mapping[str, Any],
    ) -> None:
        used = [place for place, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node.users]
        frozen = [p for p in used if settings["freeze"] and p not in written and memory.can_freeze(inputs[p])]
        self._snapshots = {place: memory.SavedValue(inputs[place]) for place in frozen}
        self._taken = {place: memory.TorchInput(inputs[place]) for place in used if place not in frozen}
        module = _RowMajor(graph, {place: inputs[place] for place in frozen}, self._taken, results)
        examples = tuple(inputs[place].detach().permute(taken.axes) for place, taken in self._taken.items())
        self._program = compiling.compile_one(
            module, examples, settings["target"], settings["store"], None, settings["verify"]
        )

    def is_current(self, inputs: Sequence[torch.Tensor]) -> bool:
        return all(snapshot.matches(inputs[place]) for place, snapshot in self._snapshots.items())

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return outputs_of(self._program, [taken.of(inputs[place]) for place, taken in self._taken.items()])


class _RowMajor(torch.nn.Module):
    """A program's tensors are row-major, so each is passed with its axes in the order that memory has them."""

    def __init__(
        self,
        graph: GraphModule,
        frozen: Mapping[int, torch.Tensor],
        taken: Mapping[int, memory.TorchInput],
        results: Sequence[memory.TorchOutput],
    ) -> None:
        super().__init__()
        self.graph, self._count = graph, len(graph.graph.find_nodes(op="placeholder"))
        self._taken = {place: memory.inverse(argument.axes) for place, argument in taken.items()}
        self._results = [result.axes for result in results]
        # Copies, since storing a weight asks for a pointer that could write to it.
        self.frozen = torch.nn.ParameterDict(
            {str(p): torch.nn.Parameter(x.detach().clone(), requires_grad=False) for p, x in frozen.items()}
        )

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = {int(place): value for place, value in self.frozen.items()}
        given |= {p: memory.permuted(x, axes) for (p, axes), x in zip(self._taken.items(), inputs, strict=True)}
        outputs = with_origins(self.graph, *map(given.get, range(self._count)))
        # A graph that only checks its inputs has no result, and a program must have one.
        return tuple(map(memory.permuted, outputs, self._results)) or (torch.zeros(()),)


def _viewed(node: Node) -> Node | None:
    """What it is a view of."""
    source = node.args[0] if node.args and isinstance(node.args[0], Node) else None
    if node.target is operator.getitem:
        return source if source and _viewed(source) else None
    return source if getattr(node.target, "is_view", False) and len(node.all_input_nodes) == 1 else None


def _base(node: Node) -> Node:
    while source := _viewed(node):
        node = source
    return node


def _writes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.target, OpOverload) and node.target._schema.is_mutable]


def _computed(graph: Graph) -> list[Node]:
    """The nodes that the program must return, for all that is returned or written to be views of those or of inputs."""
    writes = _writes(graph)
    needed = (node for user in (*writes, graph.output_node()) for node in user.all_input_nodes)
    outputs = [node for node in dict.fromkeys(needed) if _base(node) not in writes]
    sharers = Counter(map(_base, outputs))
    found = (
        node if sharers[_base(node)] == 1 and memory.is_dense(node.meta["val"]) else _base(node)
        for node in outputs
        if _base(node).op != "placeholder"
    )
    return list(dict.fromkeys(found))


def _epilogue(module: GraphModule, computed: Sequence[Node]) -> GraphModule:
    """Takes the inputs and then the computed tensors."""
    epilogue, given = Graph(), (*module.graph.find_nodes(op="placeholder"), *computed)
    copies, writes = {node: epilogue.placeholder(node.name) for node in given}, set(_writes(module.graph))
    for node in module.graph.nodes:
        if node not in copies and (node in writes or node.op == "output" or _viewed(node) in copies):
            copies[node] = epilogue.node_copy(node, copies.__getitem__)
    epilogue.eliminate_dead_code()
    return GraphModule({}, epilogue)


def _returning(module: GraphModule, computed: Sequence[Node]) -> GraphModule | None:
    """None if that leaves nothing to do."""
    graph, copies = Graph(), dict[Node, Node]()
    graph.graph_copy(module.graph, copies)
    graph.output(tuple(copies[node] for node in computed))
    for write in _writes(graph):
        write.replace_all_uses_with(write.all_input_nodes[0])
        graph.erase_node(write)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        # Export would give an op that has no trace the line of Dawn's that runs this graph.
        node.meta = {"stack_trace": node.meta.get("stack_trace") or "unknown"}
        if "_foreach_" in str(node.target):
            node.target = _one_by_one(node.target)
        elif str(node.target) == "prims.fma.default":
            node.target = _multiply_add
        elif isinstance(node.target, OpOverload) and _UNWRITTEN.match(node.target._schema.name):
            node.target = _zeroed(node.target)
    is_idle = all(node.op in ("placeholder", "output") for node in graph.nodes)
    return None if is_idle else GraphModule(module, graph)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    """Dynamo writes `addcmul_` with an op of Inductor's, which means this in eager PyTorch."""
    return a * b + c


def _zeroed(op: Any) -> Callable[..., Any]:
    """A program returns no unwritten memory, but the code after a graph break may be what fills it."""

    def zeros(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs).zero_()

    return zeros


def _one_by_one(op: Any) -> Callable[..., Any]:
    """PyTorch's own kernel for an op on lists, which calls the plain op on each tensor."""

    def for_each(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    return for_each


def _check_strided_reads(graph: Graph) -> None:
    """A program is given a tensor's elements, and not the memory around them."""
    partial = set()
    for node in graph.nodes:
        if node.op == "placeholder" and (node.meta["val"].storage_offset() or not memory.is_dense(node.meta["val"])):
            partial.add(node)
        elif node.all_input_nodes and node.all_input_nodes[0] in partial:
            if "as_strided" in str(node.target):
                raise CompileError("the graph uses as_strided, and an input is part of a larger tensor; pass a clone")
            partial.add(node)
