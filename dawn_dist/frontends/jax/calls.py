"""A jitted function with its arguments, and the flat list of arrays that a program takes in their place."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from dawn_dist.frontends import examples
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
        wanted = "a JAX function needs example inputs: an array, a tuple of arguments or a dict of keywords"
        args, kwargs = examples.as_arguments(example_inputs, _is_array(example_inputs), wanted)
        name, signature = getattr(function, "__name__", "the function"), inspect.signature(function)
        return cls(function, signature, examples.bind(name, signature, args, kwargs))

    @property
    def arrays(self) -> list[Any]:
        return [plain(leaf) for leaf in jax.tree.leaves(list(self.arguments.values())) if _is_array(leaf)]

    @property
    def positional(self) -> int:
        """The number of arguments that can be given by position."""
        return len(inspect.BoundArguments(self.signature, dict(self.arguments)).args)

    @property
    def paths(self) -> list[list[Any]]:
        """The path to each of `arrays`: its parameter, and then the keys, indices and attributes."""
        return [
            [parameter, *(getattr(key, next(a for a in ("key", "idx", "name") if hasattr(key, a))) for key in path)]
            for parameter, value in self.arguments.items()
            for path, leaf in jax.tree.leaves_with_path(value)
            if _is_array(leaf)
        ]

    @property
    def names(self) -> list[str]:
        """The names of `arrays`. One inside an argument is named after its path, as in `batch_ids` or `states_0`."""
        names: list[str] = []
        for parameter, value in self.arguments.items():
            start = "" if self.signature.parameters[parameter].kind is inspect.Parameter.VAR_KEYWORD else parameter
            for path, leaf in jax.tree.leaves_with_path(value):
                if _is_array(leaf):
                    names.append(examples.unused(as_name(start + jax.tree_util.keystr(path)) or "_", names))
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
    """A program takes and gives a random key as the integers that it consists of."""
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
