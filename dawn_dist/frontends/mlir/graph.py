"""A function in any dialect becomes imported IR: its weights are its first arguments, and each op has an id."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch_mlir import ir

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends.imported import Imported, Put, stored
from dawn_dist.frontends.mlir import constants, entry, halves, identities, types
from dawn_dist.ir import modules, retyping
from dawn_dist.ir.attributes import CONSTRAINTS, DIMENSIONS, SHAPE, dimensions_attribute, sizes_attribute
from dawn_dist.plan import shapes
from dawn_dist.plan.model import (
    Constraint,
    Dimension,
    DType,
    Example,
    OpTable,
    Reference,
    Signature,
    TensorSpec,
    Weights,
)
from dawn_dist.plan.shapes import Size, symbol
from dawn_dist.runtime import inputs as binding
from dawn_dist.runtime.errors import InputShapeError
from dawn_dist.runtime.tensors import Array

_DIALECT = "dawn.dialect"
"""Not imported from `lowerings.dialects`, which would put every lowering into the key of every import."""

_LARGEST_BOUND = 1 << 40

Widened = Callable[[list[Array]], Sequence[Array] | None]
"""Runs a model in float32 on its weights and inputs. It gives None if the model has no such form."""


@dataclass(frozen=True)
class Graph:
    ir: str
    ops: OpTable
    weights: tuple[tuple[TensorSpec, Array], ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[tuple[DType, types.TensorType], ...]
    dtype: DType
    """The narrowest floating type that it computes in."""
    dimensions: tuple[Dimension, ...] = ()
    constraints: tuple[Constraint, ...] = ()

    @property
    def signature(self) -> Signature:
        """Without its outputs."""
        return Signature(tuple(spec for spec, _ in self.weights), self.inputs, (), self.dimensions, self.constraints)

    @property
    def output_names(self) -> list[str]:
        return [f"output{slot}" for slot in range(len(self.outputs))]

    def sized(
        self,
        inputs: Sequence[Sequence[Size]],
        example: Mapping[str, int],
        constraints: Sequence[Constraint],
        given: Sequence[Sequence[int] | None],
    ) -> "Graph":
        """With inputs of these shapes. `given` are those of the user's examples, which must fit."""
        specs = tuple(replace(spec, shape=tuple(shape)) for spec, shape in zip(self.inputs, inputs, strict=True))
        free = tuple(Dimension(name, size) for name, size in example.items())
        _check_example(Signature((), specs, (), free, tuple(constraints)), given)
        dimensions = tuple(_bounded(dimension, constraints) for dimension in free)
        with modules.context():
            module = modules.parse(self.ir)
            state_shapes(module, [*(spec.shape for spec, _ in self.weights), *inputs])
            attributes = modules.main_function(module).attributes
            attributes[DIMENSIONS] = dimensions_attribute(dimensions)
            attributes[CONSTRAINTS] = sizes_attribute(constraint.holds for constraint in constraints)
            text = modules.text(module)
        return replace(self, ir=text, inputs=specs, dimensions=dimensions, constraints=tuple(constraints))

    def reference(
        self, inputs: Sequence[Array], outputs: Sequence[Array], framework: str, widened: Widened | None, put: Put
    ) -> Reference:
        """A model in half precision is held to its answer in float32, within twice the error of `outputs`."""
        dtype, errors = DType.F32, tuple[float, ...]()
        if self.dtype.is_half and widened:
            arguments = (*self.weights, *zip(self.inputs, inputs, strict=True))
            singles = widened([halves.widened(array, spec.dtype) for spec, array in arguments])
            if singles and (own := halves.own_errors(outputs, singles, self.dtype)):
                outputs, dtype, errors = singles, self.dtype, own
        given, answered = (tuple(stored(array, put) for array in side) for side in (inputs, outputs))
        return Reference((Example(given, answered, errors),), framework, dtype)

    def imported(self, reference: Reference, shapes: Sequence[tuple[Size, ...]], put: Put) -> Imported:
        """`shapes` are those of the outputs."""
        activity.begin("weights")
        described = zip(self.output_names, self.outputs, shapes, strict=True)
        outputs = tuple(TensorSpec(name, dtype, shape) for name, (dtype, _), shape in described)
        weights = Weights(tuple(stored(array, put).blob for _, array in self.weights))
        return Imported(self.ir, replace(self.signature, outputs=outputs), self.ops, weights, reference)


def with_others(first: Reference, others: Iterable[Reference]) -> Reference:
    """One reference with the examples of all that are measured in the same way as the first."""
    alike = (example for other in others if other.dtype is first.dtype for example in other.examples)
    return replace(first, examples=(*first.examples, *alike))


def state_shapes(module: ir.Module, arguments: Sequence[Sequence[Size]]) -> None:
    """A type may leave open what is known to be a number."""
    kinds = (types.at_border("an input", argument.type)[1] for argument in entry.body(module).arguments)
    stated = [{} if k.is_static else {SHAPE: sizes_attribute(shape)} for k, shape in zip(kinds, arguments, strict=True)]
    modules.main_function(module).attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, stated)))


def linear(size: Size) -> tuple[str, int, int] | None:
    """The dimension, the factor and the offset of a size from which a call can tell that dimension's value."""
    for name in shapes.symbols(size):
        if (terms := shapes.terms(size)).keys() - {()} == {(name,)}:
            return name, terms[name,], terms.get((), 0)
    return None


def example_of(inputs: Sequence[Sequence[Size]], given: Sequence[Sequence[int] | None]) -> dict[str, int]:
    """The dimensions that examples of the `given` shapes tell the value of."""
    values: dict[str, int] = {}
    for shape, example in zip(inputs, given, strict=True):
        for size, found in zip(shape, example or (), strict=False):
            if form := linear(size):
                name, factor, offset = form
                values.setdefault(name, (found - offset) // factor)
    return values


def _check_example(signature: Signature, given: Sequence[Sequence[int] | None]) -> None:
    example = signature.example_sizes
    made = ([shapes.evaluate(size, example) for size in spec.shape] for spec in signature.inputs)
    try:
        binding.bind(
            signature, tuple(tuple(own if shape is None else shape) for own, shape in zip(made, given, strict=True))
        )
    except InputShapeError as error:
        raise StageError(f"the example inputs do not fit the model: {error}", step="inputs") from None
    for constraint in signature.constraints:
        if strange := shapes.symbols(constraint.holds) - example.keys():
            raise StageError(f"no input has the dimension {min(strange)!r}, and {constraint.message}", step="inputs")
        if not shapes.evaluate(constraint.holds, example):
            sizes = binding.describe({name: example[name] for name in sorted(shapes.symbols(constraint.holds))})
            raise StageError(f"the model does not allow the example's {sizes}: {constraint.message}", step="inputs")


def _bounded(dimension: Dimension, constraints: Sequence[Constraint]) -> Dimension:
    """With the bounds that follow from the constraints on it alone."""
    name, limits = dimension.name, []
    own = [each.holds for each in constraints if shapes.symbols(each.holds) == {name}]

    def fails(holds: Size, size: int) -> bool:
        try:
            return not shapes.evaluate(holds, {name: size})
        except ZeroDivisionError:
            return True

    for holds in own:
        limit = bisect.bisect(range(_LARGEST_BOUND), False, dimension.example, key=partial(fails, holds)) - 1
        limits += [limit] * (holds == shapes.truth("le", symbol(name), limit))
    least = next(size for size in itertools.count(1) if not any(fails(holds, size) for holds in own))
    return replace(dimension, minimum=least, maximum=min(limits, default=None))


def import_graph(
    module: ir.Module, dialect: str, names: Sequence[str], weights: Sequence[Array] = (), file: str | None = None
) -> Graph:
    """The module is one function, which takes `weights` and then inputs of these `names`. If their shapes are
    dynamic, `Graph.sized` must follow.
    """
    activity.begin("import-graph")
    block = entry.body(module)
    arguments = list(block.arguments)
    inputs = arguments[len(weights) :]
    given = dict(zip(arguments, weights, strict=False)) | constants.lift(module)
    used = {argument: array for argument, array in given.items() if any(argument.uses)}
    halves.convert_at_border(module, dialect, inputs)
    named = tuple((_spec(f"weight{slot}", argument), array) for slot, (argument, array) in enumerate(used.items()))
    specs = tuple(map(_spec, names, inputs))
    _keep_arguments(module, [*used, *inputs])
    outputs = tuple(types.at_border(f"output{slot}", value.type) for slot, value in enumerate(entry.results(module)))
    if not outputs:
        raise StageError("the model returns no tensor", step="import-graph")
    ops = identities.assign(module, file)
    module.operation.attributes[_DIALECT] = ir.StringAttr.get(dialect)
    if dialect == "torch":
        modules.main_function(module).attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
    return Graph(modules.text(module), ops, named, specs, outputs, halves.narrowest(module))


def _spec(name: str, value: ir.Value) -> TensorSpec:
    dtype, kind = types.at_border(name, value.type)
    return TensorSpec(name, dtype, kind.known_sizes)


def _keep_arguments(module: ir.Module, kept: Sequence[ir.Value]) -> None:
    """In this order."""
    block = entry.body(module)
    count = len(block.arguments)
    for argument in kept:
        argument.replace_all_uses_with(block.add_argument(argument.type, ir.Location.unknown()))
    for number in reversed(range(count)):
        block.erase_argument(number)
    retyping.restate(modules.main_function(module))
