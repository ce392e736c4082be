"""A module with the arguments to call it on, and the flat list of tensors that a program takes in their place."""

import dataclasses
import inspect
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.func import functional_call
from torch.utils import _pytree as pytree

from dawn_dist.errors import StageError
from dawn_dist.frontends import examples
from dawn_dist.frontends.pytorch.rewrites import flex

_NUMBERS = (
    (bool | torch.SymBool, torch.bool),
    (int | torch.SymInt, torch.int64),
    (float | torch.SymFloat, torch.float64),
)


@dataclass(frozen=True)
class Effects:
    """What a call changes in place."""

    inputs: tuple[int, ...] = ()
    """The positions of the changed inputs among its tensors."""
    state: tuple[str, ...] = ()
    """The module's own tensors, by name."""


@dataclass(frozen=True)
class ModuleCall:
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    """In the order of `forward`'s parameters."""
    state: Mapping[str, torch.Tensor] | None = None
    """Parameters and buffers that `outputs` uses in place of the module's own."""
    effects: Effects = dataclasses.field(default_factory=Effects)

    @classmethod
    def of(cls, module: torch.nn.Module, example_inputs: object) -> Self:
        """`example_inputs` is a tuple or list of arguments, a mapping of keywords, or one tensor or array."""
        if example_inputs is None:
            raise StageError(
                "a module needs example inputs, as in dawn_dist.compile(model, (torch.randn(1, 16),))", step="inputs"
            )
        is_array = isinstance(example_inputs, torch.Tensor | np.ndarray | np.generic)
        wanted = "example inputs are a tensor, a tuple of arguments or a dict of keywords"
        return cls.from_arguments(module, *examples.as_arguments(example_inputs, is_array, wanted))

    @classmethod
    def from_arguments(cls, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Self:
        signature = inspect.signature(module.forward)
        examples.bind(f"{type(module).__name__}.forward", signature, args, kwargs)
        flex.allow_as_inputs((args, dict(kwargs)))
        ordered = {name: kwargs[name] for name in signature.parameters if name in kwargs} | dict(kwargs)
        args, ordered = pytree.tree_map_only((np.ndarray, np.generic), _from_numpy, (args, ordered))
        if any(tensor.layout is not torch.strided for tensor in tensors_in((args, ordered))):
            raise StageError("sparse tensors are not supported; call to_dense() on the example inputs", step="inputs")
        return cls(module, args, ordered)

    @property
    def arguments(self) -> dict[str, Any]:
        """By parameter, which is how `torch.export` lays out `dynamic_shapes`."""
        return dict(inspect.signature(self.module.forward).bind(*self.args, **self.kwargs).arguments)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tensors_in((self.args, self.kwargs))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of `tensors`. One inside an argument is named after its path, as in `batch_ids` or `states_0`."""
        parameters = inspect.signature(self.module.forward).parameters
        names: list[str] = []
        for path, leaf in pytree.tree_flatten_with_path(self.arguments)[0]:
            if isinstance(leaf, torch.Tensor):
                steps = [re.sub(r"\W+", "_", str(key).strip("[]'.")) for key in path]
                is_keyword = parameters[steps[0]].kind is inspect.Parameter.VAR_KEYWORD
                names.append(examples.unused("_".join(steps[1:] if is_keyword else steps), names))
        return tuple(names)

    @property
    def first_state(self) -> tuple[torch.Tensor, ...]:
        return tuple((self.state or {}).get(n, operator.attrgetter(n)(self.module)) for n in self.effects.state)

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> Self:
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), (self.args, dict(self.kwargs)))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def on_copies(self) -> Self:
        """Keeps the module from writing to the user's tensors, and export from taking one given twice for one input."""
        return self.with_tensors(t.detach().clone(memory_format=torch.contiguous_format) for t in self.tensors)

    def outputs(self) -> tuple[torch.Tensor, ...]:
        """The module's, then the inputs that it changed, and then its new state. The module keeps its old state."""
        call, copies = self.on_copies(), (tensor.detach().clone() for tensor in self.first_state)
        state = {**(self.state or {}), **dict(zip(self.effects.state, copies, strict=True))}
        # A model may compile parts of itself, and the reference is what eager PyTorch answers.
        with torch.compiler.set_stance("force_eager"), flex.eager_by_the_lists():
            if state:
                results = functional_call(self.module, state, call.args, dict(call.kwargs), tie_weights=False)
            else:
                results = self.module(*call.args, **call.kwargs)
        boxed = [torch.tensor(x, dtype=kind) if (kind := type_of_number(x)) else x for x in pytree.tree_leaves(results)]
        return tensors_in(
            [boxed, [call.tensors[i] for i in self.effects.inputs], [state[n] for n in self.effects.state]]
        )


def as_module(model: object, example_inputs: object) -> object:
    """A plain function of PyTorch's tensors becomes a module's `forward`. Anything else is left as it is."""
    if not (inspect.isfunction(model) and tensors_in(example_inputs)):
        return model
    return type(model.__name__, (torch.nn.Module,), {"forward": staticmethod(model)})()


def type_of_number(value: object) -> torch.dtype | None:
    """A model's result that is a number is given as a scalar of this type."""
    return next((dtype for kind, dtype in _NUMBERS if isinstance(value, kind)), None)


def tensors_in(tree: object) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _from_numpy(array: np.ndarray | np.generic) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))
