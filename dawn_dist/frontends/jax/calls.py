"""A jitted function with its arguments, and the flat list of arrays that a program takes in their place."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.frontends.mlir.entry import as_name


@dataclass(frozen=True)
class FunctionCall:
    """Arrays are inputs. Any other argument, such as a Python number, keeps its value."""

    function: Callable[..., Any]
    signature: inspect.Signature
    arguments: Mapping[str, Any]
    """By parameter, in their order."""

    @classmethod
    def of(cls, function: Any, example_inputs: object) -> Self:
        """`example_inputs` is a tuple or list of arguments, a mapping of keywords, or one array."""
        if _is_array(example_inputs):
            example_inputs = (example_inputs,)
        if not isinstance(example_inputs, tuple | list | Mapping):
            raise StageError(
                "a JAX function needs example inputs: an array, a tuple of arguments or a dict of keywords, "
                f"not {type(example_inputs).__name__}",
                step="inputs",
            )
        args, kwargs = ((), example_inputs) if isinstance(example_inputs, Mapping) else (example_inputs, {})
        signature = inspect.signature(function)
        try:
            return cls(function, signature, signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            name, parameters = getattr(function, "__name__", "the function"), ", ".join(signature.parameters)
            raise StageError(f"the example inputs do not fit {name}({parameters}): {error}", step="inputs") from None

    @property
    def arrays(self) -> list[Any]:
        return [plain(leaf) for leaf in jax.tree.leaves(list(self.arguments.values())) if _is_array(leaf)]

    @property
    def positional(self) -> int:
        """The number of arguments that can be given by position."""
        return len(inspect.BoundArguments(self.signature, dict(self.arguments)).args)

    @property
    def paths(self) -> list[list[Any]]:
        """To each of `arrays`: its parameter, and then the keys, indices and attributes."""
        return [
            [parameter, *(getattr(key, next(a for a in ("key", "idx", "name") if hasattr(key, a))) for key in path)]
            for parameter, value in self.arguments.items()
            for path, leaf in jax.tree.leaves_with_path(value)
            if _is_array(leaf)
        ]

    @property
    def names(self) -> list[str]:
        """Of `arrays`. One inside an argument is named after the way to it, as in `batch_ids` or `states_0`."""
        names: list[str] = []
        for parameter, value in self.arguments.items():
            start = "" if self.signature.parameters[parameter].kind is inspect.Parameter.VAR_KEYWORD else parameter
            for path, leaf in jax.tree.leaves_with_path(value):
                if _is_array(leaf):
                    name = as_name(start + jax.tree_util.keystr(path)) or "_"
                    while name in names:
                        name += "_"
                    names.append(name)
        return names

    def __call__(self, *arrays: Any) -> list[Any]:
        """The outputs, flattened, with these in place of `arrays`."""
        remaining = iter(arrays)
        values = jax.tree.map(
            lambda leaf: like(leaf, next(remaining)) if _is_array(leaf) else leaf, list(self.arguments.values())
        )
        bound = inspect.BoundArguments(self.signature, dict(zip(self.arguments, values, strict=True)))
        return list(map(plain, jax.tree.leaves(self.function(*bound.args, **bound.kwargs))))


def plain(array: Any) -> Any:
    """A random key crosses the border as its words."""
    return jax.random.key_data(array) if _is_key(array) else array


def like(example: Any, array: Any) -> Any:
    """Undoes `plain`."""
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(example)) if _is_key(example) else array


def on_host(arrays: Sequence[Any]) -> list[np.ndarray]:
    """In the types that JAX takes them in, which have 32 bits unless 64 are enabled."""
    return [np.asarray(array, jax.dtypes.canonicalize_dtype(np.asarray(array).dtype)) for array in arrays]


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
