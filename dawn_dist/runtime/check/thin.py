"""A thin program: an exported file without its seeded tensors, and with a checksum for each large output."""

import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dawn_dist.plan import shapes
from dawn_dist.plan.model import Digest, DType, Example, Reference, Signature, StoredTensor, Trial
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import archive, comparison
from dawn_dist.runtime.check import seeded
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array

SUFFIX = ".thin"
_CHECKSUM = 16381
"""Elements of a checksum. As it is prime, no row or tile of an output is always added to the same place."""

Read = Callable[[Digest], bytes]


def write(path: str | os.PathLike[str], linked: Linked, reference: Reference, read: Read) -> None:
    """Of the trials, and of the examples after the first, those with a large input are left out."""
    remade = {digest for digest, make in _recipes(linked, reference).items() if archive.digest_of(make()) == digest}
    checksums: dict[Digest, bytes] = {}

    def shortened(tensor: StoredTensor) -> StoredTensor:
        (output,) = read_tensors([tensor], read)
        if (short := checksum(output)) is output:
            return tensor
        checksums[digest := archive.digest_of(short.tobytes())] = short.tobytes()
        return StoredTensor(DType.F64 if tensor.dtype is DType.F64 else DType.F32, short.shape, digest)

    def is_light(case: Example | Trial) -> bool:
        return all(math.prod(tensor.shape) <= _CHECKSUM for tensor in case.inputs)

    def thinned(example: Example) -> Example:
        trials = (replace(t, outputs=tuple(map(shortened, t.outputs))) for t in example.trials if is_light(t))
        return replace(example, outputs=tuple(map(shortened, example.outputs)), trials=tuple(trials))

    examples = tuple(map(thinned, (*reference.examples[:1], *filter(is_light, reference.examples[1:]))))
    archive.write(path, linked, replace(reference, examples=examples), lambda d: checksums.get(d) or read(d), remade)


def reader(file: archive.Archive) -> Read:
    recipes = _recipes(file.linked(), file.reference())

    def read(digest: Digest) -> bytes:
        if digest in file or digest not in recipes:
            return file.read(digest)
        if archive.digest_of(data := recipes[digest]()) != digest:
            raise LoadError(f"blob {digest[:12]} is neither in the file nor what its seed gives")
        return data

    return read


def checksum(output: Array) -> Array:
    """A large float output's slices, summed with seeded signs. Any other output is its own checksum.

    The sums are divided by the root of the slices' number. Values and rounding errors so keep their size, and the
    output's tolerance holds, but the error of a lone element shrinks by that root. NaN and infinities are not summed.
    The bits of a hash of their places follow the sums, as NaN or 0, so that those must match exactly.
    """
    if output.dtype.kind != "f" or output.size <= _CHECKSUM:
        return output
    slices = np.pad(output.ravel(), (0, -output.size % _CHECKSUM), constant_values=np.nan).reshape(-1, _CHECKSUM)
    signs, finite = np.copysign(1, seeded.operand("signs", (len(slices), 1))), np.isfinite(slices)
    sums = (slices * signs).sum(axis=0, dtype=np.float64, where=finite) / math.sqrt(len(slices))
    places = zlib.crc32(np.packbits([finite, slices == np.inf, slices == -np.inf]).tobytes())
    marks = [np.nan if places >> bit & 1 or not finite.any() else 0 for bit in range(32)]
    total: Array = np.concatenate([np.where(finite.any(axis=0), sums, np.nan), marks])
    return total.astype(np.promote_types(output.dtype, np.float32))


@dataclass(frozen=True)
class Checksummed:
    """A program whose outputs can be compared with those of a thin reference."""

    program: comparison.Runnable

    @property
    def signature(self) -> Signature:
        return self.program.signature

    def __call__(self, *inputs: Any) -> tuple[Array, ...]:
        return tuple(map(checksum, comparison.outputs_of(self.program, inputs)))


def _recipes(linked: Linked, reference: Reference) -> dict[Digest, Callable[[], bytes]]:
    """What each float weight and input would hold if it came from its seed."""
    signature = linked.plan.signature
    tensors = [
        (seeded.weight, spec.name, StoredTensor(spec.dtype, tuple(shapes.evaluate(n, {}) for n in spec.shape), blob))
        for spec, blob in zip(signature.weights, linked.weights, strict=True)
    ]
    for example in reference.examples[:1]:
        tensors += [(seeded.operand, s.name, given) for s, given in zip(signature.inputs, example.inputs, strict=True)]

    def make(draw: Callable[[str, tuple[int, ...]], Array], name: str, tensor: StoredTensor) -> bytes:
        return seeded.as_bytes(draw(name, tensor.shape), tensor.dtype)

    return {t.blob: partial(make, draw, name, t) for draw, name, t in tensors if t.dtype.is_float and all(t.shape)}
