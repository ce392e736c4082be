"""The configurations of `@triton.autotune` after the first, which are read for `--tune` and leave the graph alone."""

import copy
import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from torch.overrides import TorchFunctionMode

from dawn_dist.errors import StageError
from dawn_dist.plan.model import Op

_POSITION = re.compile(r'"kernel":(\d+):0')
_METADATA = ("__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride")


def name(config: Any) -> str:
    settings = ((key, value) for key, value in config.all_kwargs().items() if (key, value) != ("num_ctas", 1))
    return ",".join(f"{key}={getattr(value, '__name__', value)}" for key, value in settings)


def prepared(tuner: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a launch in `config`. Its `pre_hook` may set a descriptor's box, so it is given copies."""
    args = [_own(each) for each in args]
    named = dict(**{key: _own(each) for key, each in kwargs.items()}, **config.all_kwargs())
    if config.pre_hook:
        with _MetadataOnly():
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | named)
    return args, named


def cause(error: Exception) -> str:
    """It enters the IR, so it names no folder."""
    words = str(error) if isinstance(error, StageError) else f"it raises {type(error).__name__}: {error}"
    return re.sub(r" at \S*/", " at ", words)


def with_positions_of(first: Sequence[Op], text: str, ops: Sequence[Op]) -> str:
    """Gives each op the position of its counterpart in the first configuration, whose ops are the model's.

    One that has none counts as an op of the same Python line, or else as the kernel itself.
    """
    ours, theirs = ([(op.kind, op.source) for op in each] for each in (ops, first))
    by_line = {op.source: place for place, op in enumerate(first)}
    places = [by_line.get(op.source, 0) for op in ops]
    for start, other, length in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks():
        places[start : start + length] = range(other, other + length)
    return _POSITION.sub(lambda found: f'"kernel":{places[int(found[1]) - 1] + 1}:0', text)


def _own(value: Any) -> Any:
    if hasattr(value, "block_shape"):
        value = copy.copy(value)
        value.block_shape = list(value.block_shape)
    return value


class _MetadataOnly(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _METADATA:
            raise StageError(f"its pre_hook calls {func.__name__} on a tensor, which would change the model's graph")
        return func(*args, **(kwargs or {}))
