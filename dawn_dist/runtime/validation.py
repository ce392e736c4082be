"""Checks that a plan stays inside its own memory. Kernels trust the views that they are given."""

from collections.abc import Iterable, Iterator, Mapping

from dawn_dist.plan import measured, shapes
from dawn_dist.plan.launches import Append, Argument, Launch, Plan, Space
from dawn_dist.plan.model import DType
from dawn_dist.plan.program import VERSION, Linked
from dawn_dist.runtime.errors import LoadError


class Sizes(dict[shapes.Size, int]):
    """Each size's value for one binding of the dimensions. A plan repeats a few expressions many times."""

    def __init__(self, dimensions: Mapping[str, int]) -> None:
        self.dimensions = dimensions
        self._calls: dict[str, int] = {}

    def __missing__(self, size: shapes.Size) -> int:
        try:
            self[size] = value = shapes.evaluate(size, self.dimensions, self._calls)
        except (ValueError, ZeroDivisionError) as error:
            raise _broken(str(error)) from None
        return value

    def skips(self, launch: Launch) -> bool:
        return any(self[size] <= 0 for size in launch.when)


class Bounds:
    """The distinct views of some launches, each with the size of its buffer."""

    def __init__(self, plan: Plan, launches: Iterable[Launch]) -> None:
        self._views = {
            (view.dtype, view.offset, view.shape, view.strides, plan.buffers[view.buffer].nbytes, launch.when): (
                launch,
                view,
            )
            for launch in launches
            for view in (*launch.reads, *launch.writes)
        }

    def check(self, sizes: Sizes) -> None:
        for (*_, nbytes, when), (launch, view) in self._views.items():
            start, end = (0, 0) if when and sizes.skips(launch) else _extent(view, sizes)
            if start < 0 or end > sizes[nbytes]:
                raise _broken(
                    f"kernel {launch.kernel} is given bytes {start} to {end} of buffer {view.buffer}, "
                    f"which has {sizes[nbytes]}"
                )


def check_version(version: int) -> None:
    if version > VERSION:
        raise LoadError(f"the program is in format {version}, and this Dawn reads format {VERSION}; upgrade dawn-dist")
    if version < 1:
        raise LoadError(f"the program is in format {version}, which is unknown")


def check(linked: Linked) -> None:
    """Raises `LoadError` for a program that contradicts itself. Sizes that vary are checked at their examples."""
    plan = linked.plan
    if problem := next(_problems(linked), None):
        raise _broken(problem)
    Bounds(plan, plan.load).check(Sizes({}))
    Bounds(plan, plan.phases[0]).check(Sizes(plan.signature.example_sizes))


def _problems(linked: Linked) -> Iterator[str]:
    plan, signature = linked.plan, linked.plan.signature
    if len(linked.weights) != len(signature.weights):
        yield f"it has {len(linked.weights)} weights for a signature with {len(signature.weights)}"
    specs_of = {Space.WEIGHT: signature.weights, Space.INPUT: signature.inputs, Space.OUTPUT: signature.outputs}
    for index, buffer in enumerate(plan.buffers):
        if (specs := specs_of.get(buffer.space)) is None:
            continue
        if buffer.slot is None or not 0 <= buffer.slot < len(specs):
            yield f"buffer {index} is {buffer.space} {buffer.slot}, which the signature does not have"
        elif buffer.nbytes != (spec := specs[buffer.slot]).nbytes:
            yield f"buffer {index} has {buffer.nbytes} bytes, but {spec.name!r} has {spec.nbytes}"
    outputs = sorted(buffer.slot or 0 for buffer in plan.buffers if buffer.space is Space.OUTPUT)
    if outputs != list(range(len(signature.outputs))):
        yield "its outputs do not have one buffer each"
    yield from (f"{append} does not fit it" for append in plan.appends if not _fits(append, plan))
    for launch in plan.load:
        yield from _launch_problems(linked, launch, {Space.WEIGHT, Space.CONSTANT}, {Space.CONSTANT})
    for launch in plan.call:
        yield from _launch_problems(linked, launch, set(Space), {Space.TEMPORARY, Space.OUTPUT})
    yield from _measuring_problems(linked)


def _measuring_problems(linked: Linked) -> Iterator[str]:
    plan, known = linked.plan, set[str]()
    for launch in plan.call:
        if launch.measures and linked.target.kind != "cpu":
            yield f"kernel {launch.kernel} has a size that depends on data, which only a CPU supports"
        if launch.measures:
            name, written = launch.measures.dimension, [(v.dtype, v.offset, v.shape) for v in launch.writes]
            if name in known or not measured.is_measured(name) or launch.when or written != [(DType.I64, 0, ())]:
                yield f"kernel {launch.kernel} cannot measure {name!r}"
            known.add(name)
    sizes = (*(b.nbytes for b in plan.buffers), *(c.holds for c in plan.constraints))
    for name in sorted(measured.among(*sizes, *(n for spec in plan.signature.outputs for n in spec.shape)) - known):
        yield f"no launch measures {name!r}"


def _fits(append: Append, plan: Plan) -> bool:
    """The runtime copies the input's bytes into the output itself, and then gives no launch the input."""
    inputs, outputs = plan.signature.inputs, plan.signature.outputs
    if not (0 <= append.input < len(inputs) and 0 <= append.output < len(outputs)):
        return False
    old, new, axis = inputs[append.input], outputs[append.output], append.axis
    buffers = {n for n, buffer in enumerate(plan.buffers) if (buffer.space, buffer.slot) == (Space.INPUT, append.input)}
    readers = [n for n, launch in enumerate(plan.call) if any(view.buffer in buffers for view in launch.reads)]
    return (
        readers == [append.launch]
        and len(plan.phases) == 1
        and 0 <= axis < len(old.shape)
        and (old.dtype, old.shape) == (new.dtype, (*new.shape[:axis], old.shape[axis], *new.shape[axis + 1 :]))
    )


def _launch_problems(linked: Linked, launch: Launch, readable: set[Space], writable: set[Space]) -> Iterator[str]:
    if launch.kernel not in linked.kernels:
        yield f"kernel {launch.kernel} has no binary"
    elif linked.target.kind != "cpu" and not ((gpu := linked.kernels[launch.kernel].report.gpu) and gpu.threads > 0):
        yield f"kernel {launch.kernel} does not say how many threads a block has"
    elif launch.grid and not _has_valid_parameters(linked, launch):
        yield f"the grid or the parameters of kernel {launch.kernel} do not fit it"
    for verb, views, spaces in (("reads", launch.reads, readable), ("writes", launch.writes, writable)):
        for view in views:
            if not 0 <= view.buffer < len(linked.plan.buffers):
                yield f"kernel {launch.kernel} {verb} buffer {view.buffer}, which does not exist"
            elif (space := linked.plan.buffers[view.buffer].space) not in spaces:
                yield f"kernel {launch.kernel} {verb} {space} buffer {view.buffer}, which it may not"
            elif len(view.shape) != len(view.strides):
                yield f"kernel {launch.kernel} {verb} a view without one stride for each size"


def _has_valid_parameters(linked: Linked, launch: Launch) -> bool:
    gpu, views = linked.kernels[launch.kernel].report.gpu, len(launch.reads) + len(launch.writes)
    ranks = [(len(each.shape), len(each.strides), bool(each.dtype)) for each in launch.parameters if each.shape]
    return (
        gpu is not None
        and len(launch.grid) == 3
        and min(launch.grid) > 0
        and all(each.view is None or 0 <= each.view < views for each in launch.parameters)
        and ranks == [(len(box.shape), len(box.shape), True) for box in gpu.tensor_maps]
    )


def _extent(view: Argument, sizes: Sizes) -> tuple[int, int]:
    """The first byte that a view reaches, and the one after its last."""
    first = last = sizes[view.offset]
    for size, stride in zip(view.shape, view.strides, strict=True):
        if sizes[size] <= 0:
            return 0, 0
        reach = (sizes[size] - 1) * sizes[stride]
        first, last = first + min(reach, 0), last + max(reach, 0)
    return first * view.dtype.itemsize, (last + 1) * view.dtype.itemsize


def _broken(problem: str) -> LoadError:
    return LoadError(f"the program's plan is not valid: {problem}")
