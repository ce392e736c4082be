"""A function in any dialect becomes imported IR: its weights are its first arguments, and each op has an id."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from torch_mlir import ir

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.frontends import rounding
from dawn_dist.frontends.imported import Imported, Put, stored
from dawn_dist.frontends.mlir import constants, entry, half_precision, identities, types
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import SHAPE, sizes_attribute, state_dimensions
from dawn_dist.ir.passes import retyping
from dawn_dist.plan import shapes
from dawn_dist.plan.model import Constraint, Dimension, DType, OpTable, Reference, Signature, TensorSpec, Weights
from dawn_dist.plan.shapes import Size
from dawn_dist.runtime import inputs as binding
from dawn_dist.runtime.errors import InputShapeError
from dawn_dist.runtime.tensors import Array
from dawn_dist.symbolic import solving
from dawn_dist.symbolic.ranges import Condition

_DIALECT = "dawn.dialect"
"""Not imported from `lowerings.dialects`, which would put every lowering into the key of every import."""

_SUMS = re.compile(r"reduce|sum|mean|norm|var|softmax|pool|dot|mm$|matmul|linear|conv(?!ert)|linalg\.generic")
"""Matches the name of an op that sums, in any dialect."""


@dataclass(frozen=True)
class ImportedFunction:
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
        """It has no outputs, since their shapes may not be known yet."""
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
    ) -> "ImportedFunction":
        """With inputs of these shapes. `given` are those of the user's examples, which must fit."""
        specs = tuple(replace(spec, shape=tuple(shape)) for spec, shape in zip(self.inputs, inputs, strict=True))
        free = tuple(Dimension(name, size) for name, size in example.items())
        _check_example(Signature((), specs, (), free, tuple(constraints)), given)
        dimensions = tuple(_bounded(dimension, constraints) for dimension in free)
        with modules.context():
            module = modules.parse(self.ir)
            state_shapes(module, [*(spec.shape for spec, _ in self.weights), *inputs])
            state_dimensions(modules.main_function(module), dimensions, constraints)
            text = modules.text(module)
        return replace(self, ir=text, inputs=specs, dimensions=dimensions, constraints=tuple(constraints))

    def arguments(self, inputs: Sequence[Array], *, wide: bool = False) -> list[Array]:
        """The weights and the inputs. With `wide`, in the types that `half_precision.widen` gives."""
        given = (*self.weights, *zip(self.inputs, inputs, strict=True))
        return [half_precision.widened(array, spec.dtype, self.dtype) if wide else array for spec, array in given]

    def reference(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        name: str,
        own_and_exact: tuple[rounding.Run, rounding.Run] | None,
        put: Put,
    ) -> Reference:
        """`outputs` are the framework's own. Where rounding may matter, it is asked for more."""
        framework = None
        if own_and_exact and (self.dtype.is_half or self._has_long_sum(inputs)):
            framework = rounding.Framework(*own_and_exact, self.dtype)
        example = rounding.example(inputs, outputs, framework, put)
        return Reference((example,), name, self.dtype if example.trials else DType.F32)

    def _has_long_sum(self, inputs: Sequence[Array]) -> bool:
        """A size that a type leaves open is taken for the largest dynamic size of the inputs."""
        axes = (
            pair for spec, x in zip(self.inputs, inputs, strict=True) for pair in zip(spec.shape, x.shape, strict=False)
        )
        largest = max((found for size, found in axes if size != found), default=1)

        def shapes_of(values: Iterable[ir.Value]) -> list[list[int]]:
            tensors = filter(None, (types.read(value.type) for value in values))
            return [[largest if size is None else size for size in tensor.shape] for tensor in tensors]

        with modules.context():
            module = modules.parse(self.ir)
            sums = modules.find(module, lambda name: bool(_SUMS.search(name)))
            return any(rounding.is_long_sum(shapes_of(op.operands), r) for op in sums for r in shapes_of(op.results))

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
    """States the shape of each argument whose type has a `?`, even one that has turned out to be a number."""
    kinds = (types.in_signature("an input", argument.type)[1] for argument in entry.body(module).arguments)
    stated = [{} if k.is_static else {SHAPE: sizes_attribute(shape)} for k, shape in zip(kinds, arguments, strict=True)]
    modules.main_function(module).attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, stated)))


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
    own = [each for each in constraints if shapes.symbols(each.holds) == {dimension.name}]
    least = next(size for size in itertools.count(1) if all(each.allows({dimension.name: size}) for each in own))
    conditions = (Condition("ne", each.holds, 0) for each in own)
    return reduce(solving.narrowed, conditions, replace(dimension, minimum=least))


def import_graph(
    module: ir.Module, dialect: str, names: Sequence[str], weights: Sequence[Array] = (), file: str | None = None
) -> ImportedFunction:
    """The module is one function, which takes `weights` and then inputs of these `names`. If their shapes are
    dynamic, `ImportedFunction.sized` must follow.
    """
    activity.begin("import-graph")
    block = entry.body(module)
    arguments = list(block.arguments)
    inputs = arguments[len(weights) :]
    given = dict(zip(arguments, weights, strict=False)) | constants.lift(module)
    used = {argument: array for argument, array in given.items() if any(argument.uses)}
    half_precision.convert_signature(module, dialect, inputs)
    named = tuple((_spec(f"weight{slot}", argument), array) for slot, (argument, array) in enumerate(used.items()))
    specs = tuple(map(_spec, names, inputs))
    _keep_arguments(module, [*used, *inputs])
    outputs = tuple(types.in_signature(f"output{slot}", value.type) for slot, value in enumerate(entry.results(module)))
    if not outputs:
        raise StageError("the model returns no tensor", step="import-graph")
    ops = identities.assign(module, file)
    module.operation.attributes[_DIALECT] = ir.StringAttr.get(dialect)
    if dialect == "torch":
        modules.main_function(module).attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
    return ImportedFunction(modules.text(module), ops, named, specs, outputs, half_precision.narrowest(module))


def _spec(name: str, value: ir.Value) -> TensorSpec:
    dtype, kind = types.in_signature(name, value.type)
    return TensorSpec(name, dtype, kind.known_sizes)


def _keep_arguments(module: ir.Module, kept: Sequence[ir.Value]) -> None:
    """Makes `kept` the function's only arguments, in that order."""
    block = entry.body(module)
    count = len(block.arguments)
    for argument in kept:
        argument.replace_all_uses_with(block.add_argument(argument.type, ir.Location.unknown()))
    for number in reversed(range(count)):
        block.erase_argument(number)
    retyping.restate(modules.main_function(module))
