"""Runs one kernel on numpy arrays, whoever compiled it."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator import kernels
from dawn_dist.simulator.faults import SimulatorError
from dawn_dist.simulator.kernels import Geometry
from dawn_dist.simulator.regions import Memory
from dawn_dist.simulator.tensor_maps import TensorMap
from dawn_dist.simulator.translation import TENSOR_MAP

Argument = Array | TensorMap | np.number | np.bool_ | None
"""An array is a pointer to its first element, and None a null pointer. A scalar has its parameter's exact type."""

_FLOATS = {2: "half", 4: "float", 8: "double"}


def launch(name: str, device_ir: str, chip: str, geometry: Geometry, arguments: Sequence[Argument]) -> None:
    """Runs every block of the one kernel in `device_ir`, and leaves its stores in the arrays. Errors call it `name`.

    Raises `ViolationError` at the first rule that a block breaks.
    """
    kernel = kernels.compiled(name, device_ir)
    kernel.require_count(len(arguments))
    for number, (argument, wanted) in enumerate(zip(arguments, kernel.parameters, strict=True)):
        if (given := _type_of(argument)) != wanted:
            raise SimulatorError(f"argument {number} of kernel {name} must be {wanted}, not {given}")
    memory = Memory()
    tensors = [each.tensor if isinstance(each, TensorMap) else each for each in arguments]
    addresses = _place(memory, {number: each for number, each in enumerate(tensors) if isinstance(each, np.ndarray)})
    words = []
    for number, argument in enumerate(arguments):
        if isinstance(argument, TensorMap):
            contents = np.frombuffer(argument.encode(addresses[number]), np.uint8)
            words.append(memory.adopt(contents, f"the tensor map in argument {number}"))
        elif isinstance(argument, np.generic):
            words.append(int.from_bytes(argument.tobytes(), "little"))
        else:
            words.append(addresses.get(number, 0))
    kernel.run(memory, chip, geometry, range(geometry.blocks), words)


def _type_of(argument: Argument) -> str:
    if isinstance(argument, TensorMap):
        return TENSOR_MAP
    if argument is None or isinstance(argument, np.ndarray):
        return "ptr"
    if isinstance(argument, np.bool_):
        return "i1"
    if isinstance(argument, np.integer):
        return f"i{8 * argument.itemsize}"
    if isinstance(argument, np.floating) and argument.itemsize in _FLOATS:
        return _FLOATS[argument.itemsize]
    return f"a Python {type(argument).__name__}"


def _place(memory: Memory, arrays: dict[int, Array]) -> dict[int, int]:
    """The address of each. Arrays that overlap share an allocation, which is writable if they all are."""
    groups: list[list[int]] = []
    bounds, end = {number: byte_bounds(array) for number, array in arrays.items()}, 0
    for number in sorted(arrays, key=bounds.__getitem__):
        if any(stride < 0 for stride in arrays[number].strides):
            raise SimulatorError(f"argument {number} has a negative stride")
        if bounds[number][0] >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, bounds[number][1])
    addresses: dict[int, int] = {}
    for group in groups:
        start, end = bounds[group[0]][0], max(bounds[number][1] for number in group)
        first = as_strided(arrays[group[0]], (1,), (arrays[group[0]].itemsize,)).view(np.uint8)
        writable = all(arrays[number].flags.writeable for number in group)
        base = memory.adopt(as_strided(first, (end - start,), (1,), writeable=writable), f"argument {group[0]}")
        addresses |= {number: base + bounds[number][0] - start for number in group}
    return addresses
