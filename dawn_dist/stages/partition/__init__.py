"""`partition`: a model's Linalg becomes fused kernels, and the plan that launches them."""

from collections.abc import Callable, Mapping, Sequence

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.ir.graph import attention_matching, half_precision, printing, tensors
from dawn_dist.ir.graph.expressions import Tensor
from dawn_dist.ir.graph.tensors import Computed, Count, Graph
from dawn_dist.ir.linalg.reader import read_graph
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes.steps import taken
from dawn_dist.plan import codec, measured, shapes
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Signature, TensorSpec
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.partition import blocks, fusion, kv_caches
from dawn_dist.stages.partition.buffers import Buffers
from dawn_dist.stages.partition.lowering import Lowering
from dawn_dist.symbolic import ranges
from dawn_dist.targets import registry

REWRITES: Mapping[str, Callable[[Sequence[Tensor]], Sequence[Tensor]]] = {
    "absorb-widening": half_precision.absorb_widening,
    "match-attention": attention_matching.match_attention,
    "fuse-masks": blocks.fuse_masks,
    "tabulate-masks": blocks.with_tables,
}
"""The steps between reading the graph and fusing it. Each takes the tensors in order, and gives the new order."""


def run(request: Request, blobs: Blobs) -> Parts:
    signature = codec.decode(blobs.get(request.inputs["import.signature"]), Signature)
    with modules.context(), ranges.assuming(ranges.loosened(signature.dimensions)):
        module = modules.parse(blobs.get(request.inputs["linalg.ir"]))

        def shown() -> str:
            return printing.text(order)

        with taken("read-linalg", shown):
            graph = read_graph(module)
            order: Sequence[Tensor] = graph.tensors
        outputs = _outputs(graph, signature)
        counts = _counts(graph, signature, request.resolved_target)
        weights = graph.arguments[: len(signature.weights)]
        for name, rewrite in REWRITES.items():
            with taken(name, shown):
                order = rewrite(order)
        with taken("fuse", lambda: printing.text(live, chosen.fused)):
            chosen = fusion.choose([*order, *outputs], {*outputs, *graph.checks, *counts}, weights)
            live = [tensor for tensor in (*order, *outputs) if tensor in chosen.live]
        found = {} if counts else kv_caches.find(live, graph.arguments[len(weights) :], outputs)
        activity.begin("make-kernels")
        target = request.resolved_target
        lowering = Lowering(chosen, Buffers(signature), registry.backend(target), found, target)
        lowering.lower(order, outputs)
        activity.begin("share-buffers")
        buffers, (load, call) = lowering.buffers.share(lowering.load, lowering.call)
    texts = lowering.kernels.texts
    constraints = tuple(dict.fromkeys(signature.constraints + graph.constraints))
    plan = Plan(signature, tuple(texts), buffers, load, call, constraints, tuple(lowering.appends))
    kernels = {f"kernel/{kernel.id}": blobs.put(text.encode()) for kernel, text in texts.items()}
    kernels |= {f"configuration/{n}": blobs.put(text.encode()) for n, text in lowering.kernels.configurations.items()}
    return {"plan": blobs.put(codec.encode(plan)), **kernels}


def _outputs(graph: Graph, signature: Signature) -> list[Computed]:
    """A copy of each result, which is dropped again where the result can be written straight to the output."""
    outputs = []
    for result, spec in zip(graph.results, signature.outputs, strict=True):
        _check(result.shape, spec, signature)
        value = result.at(tensors.identity(spec.shape))
        outputs.append(Computed(spec.shape, result.element, value, stored=True, origins=result.origins))
    return outputs


def _counts(graph: Graph, signature: Signature, target: Target) -> list[Count]:
    for dimension in signature.dimensions:
        if measured.is_measured(dimension.name):
            raise StageError(f"the name {dimension.name!r} is kept for sizes that depend on data; rename the dimension")
    counts = [tensor for tensor in graph.tensors if isinstance(tensor, Count)]
    if counts and target.kind != "cpu":
        message = "a size depends on data, which only a CPU target supports; keep the shape and mask the values instead"
        raise StageError(message, op=next(iter(counts[0].origins), None))
    return counts


def _check(shape: tuple[shapes.Size, ...], spec: TensorSpec, signature: Signature) -> None:
    example = signature.example_sizes
    # A measured dimension has no example, so a small and a large value are tried, where the model allows them.
    for least in (2, 1009):
        trial = example | {name: least + n for n, name in enumerate(sorted(measured.among(*shape, *spec.shape)))}
        if trial != example and not all(each.allows(trial) for each in signature.constraints):
            continue
        if [shapes.evaluate(size, trial) for size in shape] != [shapes.evaluate(size, trial) for size in spec.shape]:
            raise StageError(f"lowering gave {spec.name} the shape {list(shape)}, but the model has {list(spec.shape)}")
