"""The tensor maps that TMA reads, held to the rules of CUDA's `cuTensorMapEncodeTiled`."""

import struct
from dataclasses import dataclass
from typing import Literal

from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator.faults import SimulatorError
from dawn_dist.simulator.limits import MAX_RANK, TENSOR_MAP_BYTES

OFFSETS = {"address": 0, "strides": 8, "sizes": 48, "box": 68, "rank": 88, "swizzle": 92}
"""Of the fields of `%TensorMap` in tma.ll."""
SWIZZLES = (0, 32, 64, 128)
"""In bytes, by the code that PTX and the driver give them."""

_PIECE = 16
_MAX_BOX = 256


@dataclass(frozen=True)
class TensorMap:
    """Tiled, with no interleave, and with zeros outside the tensor."""

    tensor: Array
    box: tuple[int, ...]
    """What one copy moves, in the order of the tensor's axes."""
    swizzle: Literal[0, 32, 64, 128] = 0
    """In bytes."""

    def encode(self, address: int) -> bytes:
        """As `%TensorMap` in tma.ll, for the tensor's copy at `address`."""
        tensor, rank = self.tensor, self.tensor.ndim
        if not 1 <= rank == len(self.box) <= MAX_RANK or not tensor.size:
            raise SimulatorError(f"a tensor map's tensor and box have the same 1 to {MAX_RANK} axes, and none is empty")
        *strides, step = tensor.strides
        if step != tensor.itemsize or any(each < 0 or each % _PIECE for each in (address, *strides)):
            raise SimulatorError(
                f"a tensor map's rows are dense and aligned to {_PIECE} bytes, unlike {tensor.strides}"
            )
        row = self.box[-1] * step
        if not all(1 <= size <= _MAX_BOX for size in self.box) or row % _PIECE:
            raise SimulatorError(f"a box has sizes to {_MAX_BOX} and rows of {_PIECE} bytes or a multiple: {self.box}")
        if self.swizzle not in SWIZZLES or self.swizzle not in (0, row):
            raise SimulatorError(f"the simulator does not model a swizzle of {self.swizzle} bytes on rows of {row}")
        padding = (0,) * (MAX_RANK - rank)
        axes = (n for each in (tensor.strides, tensor.shape, self.box) for n in (*each[::-1], *padding))
        packed = struct.pack(f"<Q{MAX_RANK}Q{2 * MAX_RANK}III", address, *axes, rank, self.swizzle)
        return packed.ljust(TENSOR_MAP_BYTES, b"\0")
