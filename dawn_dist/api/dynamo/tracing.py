"""AOTAutograd takes the writes out of a graph, and makes them and autograd's records again around each call."""

import copy
import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch._export.utils import _collect_all_valid_cia_ops, _special_op_to_preserve_cia
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule, Interpreter, Node, traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from dawn_dist.errors import CompileError

Compiler = Callable[[GraphModule, Sequence[int]], Callable[..., Sequence[object]]]
"""Takes a graph whose only writes are to its inputs at its end, and the places of all inputs that a call writes to."""

_DIFFERENTIATES = re.compile(r"_(grad|jvp)_increment_nesting|_dual|autograd[._](grad|backward)\(")
_UNDECLARED = re.compile(
    r"aten\.(instance_norm|_saturate_weight_to_fp16|atleast_.d|broadcast_tensors|meshgrid|einsum|type_as|data"
    r"|sum_to_size|to_dense|(un)?flatten_dense_tensors|nonzero_numpy|histogramdd|_reshape_from_tensor|_to_cpu|_cast_\w+)\b"
)
"""Composite ops that write to an operand, or may return a view, though their schemas do not say so."""

ONE_AT_A_TIME = threading.RLock()
"""Tracing and export both replace kernels in PyTorch's dispatcher for a while."""


@dataclass(frozen=True)
class Boxed:
    """A number where the graph expects a tensor that holds one."""

    value: float

    def item(self) -> float:
        return self.value


@dataclass(frozen=True)
class Traced:
    function: Callable[..., Sequence[object]]
    """Takes the tensors among the arguments."""
    writes: bool


def trace(graph: GraphModule, arguments: Sequence[Any], compiler: Compiler) -> Traced:
    """The graph holds for tensors like these, and for these very numbers."""
    # The shape environment is for sizes that depend on data.
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())
    context, written = TracingContext(fake_mode), list[int]()

    def forward(functional: GraphModule, _examples: object) -> Any:
        assert context.fw_metadata
        infos = enumerate(context.fw_metadata.input_info)
        written.extend(place for place, info in infos if info.mutates_data or info.mutates_metadata)
        return make_boxed_func(compiler(functional, written))

    tensors = [fake_mode.from_tensor(x, static_shapes=True) for x in arguments if isinstance(x, torch.Tensor)]
    # Composite ops, such as attention, stay whole, so a model is lowered as `dawn_dist.compile` lowers it.
    # A whole one has no derivative, which a model that differentiates needs.
    differentiates = any(_DIFFERENTIATES.search(part.code) for part in graph.modules() if isinstance(part, GraphModule))
    composite = () if differentiates else _collect_all_valid_cia_ops()
    whole = {op: _special_op_to_preserve_cia for op in composite if not _UNDECLARED.match(str(op))}
    module = _OfTensors(graph, arguments)
    try:
        with tracing(context), _override_composite_implicit_decomp(whole), _NoBackward(module):
            function = aot_module_simplified(
                module,  # type: ignore[arg-type]
                tensors,
                fw_compiler=forward,  # type: ignore[arg-type]
                bw_compiler=lambda *_: make_boxed_func(_refuse),
                inference_compiler=forward,  # type: ignore[arg-type]
                keep_inference_input_mutations=True,
            )
    except (AssertionError, RuntimeError) as error:
        raise CompileError(f"AOTAutograd cannot trace the graph: {error}", stage="import") from error
    return Traced(function, bool(written))


def with_origins(graph: GraphModule, *arguments: Any) -> Any:
    """Runs a graph so that a trace of it keeps each op's line in the user's source."""
    with traceback.preserve_node_meta():
        return Interpreter(graph).run(*arguments)


def with_tensors_as_inputs(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """A graph may hold tensors, such as an optimiser's state. They become its last inputs."""
    graph, held = copy.deepcopy(module.graph), dict[str, tuple[Node, torch.Tensor]]()
    body = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := operator.attrgetter(node.target)(module), torch.Tensor):
            if node.target not in held:
                with graph.inserting_before(body):
                    held[node.target] = graph.placeholder(f"held_{len(held)}"), value
                held[node.target][0].meta = node.meta
            node.replace_all_uses_with(held[node.target][0])
            graph.erase_node(node)
    return (GraphModule(module, graph) if held else module), [tensor for _, tensor in held.values()]


class _OfTensors(torch.nn.Module):
    def __init__(self, graph: GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._run, self.is_running = partial(with_origins, graph), False
        self._plain = {p: value for p, value in enumerate(arguments) if not isinstance(value, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        remaining, places = iter(tensors), range(len(tensors) + len(self._plain))
        self.is_running = True
        outputs = self._run(*(self._plain[p] if p in self._plain else next(remaining) for p in places))
        self.is_running = False
        return outputs


class _NoBackward(TorchFunctionMode):
    """The backward graph is never run. Left empty, it has no activation saved for it, and needs no op's derivative."""

    def __init__(self, module: _OfTensors) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # A model may take a gradient itself, as `torch.func.grad` does.
        if func is torch.autograd.grad and not self._module.is_running:
            return tuple(torch.empty(x.shape, dtype=x.dtype) for x in args[1])
        return func(*args, **(kwargs or {}))


def _refuse(*_gradients: object) -> NoReturn:
    """A model is often called without `no_grad`, so the refusal waits until a gradient is really asked for."""
    raise CompileError('the backend "dawn" is for inference, and has no gradients; train with another backend')
