"""PyTorch's OpInfo database: a case for each op that takes float32 on the CPU.

A case is one model, which calls its op on up to three of the op's own samples and returns all the results. The samples
that have a finite answer are shuffled, with the op's name as the seed. The first whose result has several elements is
taken, so that no op passes on empty tensors alone, and then the first two others. Dawn has no say in the choice.

A sample's tensors are the model's inputs, and its other arguments are constants. An op is right if that model is
`verified`. An op that is random, or that has no sample which runs, counts like any other.
"""

import itertools
import random
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils import _pytree as pytree

from conformance.opinfo_model import Sample

SAMPLES = 3


def names() -> list[str]:
    return sorted(_ops())


def write(name: str, folder: Path) -> dict[str, Any]:
    file = folder / f"op{names().index(name)}.py"
    function = _ops()[name].op
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        function = str(function)
    # Finding the op by its name would load the database for each case, which takes ten seconds. Many are lambdas.
    file.with_suffix(".pickle").write_bytes(cloudpickle.dumps((function, samples(name))))
    file.write_text("from conformance import opinfo_model\n\n\ndef build():\n    return opinfo_model.build(__file__)\n")
    return {"source": file.name}


def samples(name: str, count: int = SAMPLES) -> list[Sample]:
    op = _ops()[name]
    with warnings.catch_warnings(action="ignore"):
        # OpInfo seeds PyTorch, numpy and Python anew for each sample.
        every = [((each.input, *each.args), each.kwargs) for each in op.sample_inputs("cpu", torch.float32)]
        random.Random(name).shuffle(every)
        copies = (pytree.tree_map_only(torch.Tensor, _copy, sample) for sample in every)
        sized = ((size, sample) for sample in copies if (size := _result_size(op.op, sample)) is not None)
        ahead, again = itertools.tee(sized)
        first = list(itertools.islice((sample for size, sample in ahead if size > 1), 1))
        others = (sample for _, sample in again if not any(sample is taken for taken in first))
        return [*first, *itertools.islice(others, count - len(first))]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A program's inputs are row-major, and share no memory."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout is torch.strided else tensor


def _result_size(function: Any, sample: Sample) -> int | None:
    """None if PyTorch refuses the sample, or if a result has nothing finite in it, which `verify` cannot vouch for."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, _copy, sample)
    try:
        results = pytree.tree_leaves(function(*args, **kwargs))
    except Exception:
        return None
    tensors = [result for result in results if torch.is_tensor(result)]
    dense = (each for each in tensors if each.layout is torch.strided and each.is_floating_point() and each.numel())
    return max((each.numel() for each in tensors), default=0) if all(each.isfinite().any() for each in dense) else None


@cache
def _ops() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}  # type: ignore[no-untyped-call]
