"""`torch.compile(model, backend="dawn")`: each graph that Dynamo captures becomes a program."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from dawn_dist.api.dynamo import tracing
from dawn_dist.api.dynamo.functional import Compiled
from dawn_dist.errors import CompileError, UsageError, unknown

_DEFAULTS = {"target": "cpu", "store": None, "verify": True, "freeze": False}
_MOST_PROGRAMS = 64


def backend(
    graph: GraphModule, _examples: Sequence[object], options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[object]]:
    """A graph is compiled when it is called, and again for other sizes or numbers, since only then are those known."""
    if wrong := [name for name in options or () if name not in _DEFAULTS]:
        raise UsageError(unknown("option", wrong[0], _DEFAULTS))
    return _Specialising(graph, {**_DEFAULTS, **(options or {})}).call


class _Specialising:
    def __init__(self, graph: GraphModule, settings: Mapping[str, Any]) -> None:
        self._graph, self._held = tracing.with_tensors_as_inputs(graph)
        self._settings = settings
        self._traced: dict[Hashable, tracing.Traced] = {}
        # Dynamo passes a float that has changed once as a tensor, and takes it out again in the graph.
        nodes = enumerate(graph.graph.find_nodes(op="placeholder"))
        self._boxed = [p for p, node in nodes if node.users and all(user.target == "item" for user in node.users)]
        self._reads_offsets = any("as_strided" in str(node.target) for node in graph.graph.nodes)

    def call(self, *given: Any) -> Sequence[object]:
        arguments = [*given, *self._held]
        for place in self._boxed:
            arguments[place] = tracing.Boxed(arguments[place].item())
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        key = (
            tuple([(x.dtype, x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in arguments]),
            self._reads_offsets and tuple([x.storage_offset() for x in tensors]),
            # Dynamo gives one graph to all modules of a class.
            self._settings["freeze"] and tuple([id(x) for x in tensors if type(x) is torch.nn.Parameter]),
        )
        traced = self._traced.get(key) or self._traced.get((key, _sharing(tensors))) or self._trace(key, arguments)
        return traced.function(*tensors)

    def _trace(self, key: Hashable, arguments: Sequence[Any]) -> tracing.Traced:
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        for device in {tensor.device for tensor in tensors if tensor.device.type != "cpu"}:
            raise CompileError(f"torch.compile's tensors must be on the CPU, not on {device}; use dawn_dist.compile")
        with tracing.ONE_AT_A_TIME:
            # What a write does depends on which inputs share memory, and Dynamo has no guard for that.
            if traced := self._traced.get(key) or self._traced.get(exact := (key, _sharing(tensors))):
                return traced
            traced = tracing.trace(self._graph, arguments, partial(Compiled, settings=self._settings))
            if len(self._traced) >= _MOST_PROGRAMS:
                del self._traced[next(iter(self._traced))]
            self._traced[exact if traced.writes else key] = traced
            return traced


def _sharing(tensors: Sequence[torch.Tensor]) -> Hashable:
    """The places of the tensors that share a storage, with where each lies in it."""
    groups: dict[int, list[int]] = {}
    for place, tensor in enumerate(tensors):
        groups.setdefault(tensor.untyped_storage()._cdata, []).append(place)
    shared = (places for places in groups.values() if len(places) > 1)
    return tuple(
        (tensors[places[0]].untyped_storage().nbytes(), *((p, tensors[p].storage_offset()) for p in places))
        for places in shared
    )
