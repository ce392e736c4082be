"""What the fake driver makes of a module's image: a kernel in numpy, or a real binary whose launches it audits."""

import ctypes
import hashlib
import io
import struct
from dataclasses import dataclass

import msgpack
import numpy as np
from elftools.elf.elffile import ELFFile

from dawn_dist.plan import shapes
from dawn_dist.plan.binaries import GPU_ALIGNMENT
from dawn_dist.plan.launches import Space
from tests.runtime.fake_driver.machine import ILLEGAL_ADDRESS, INVALID_IMAGE, RefusedError

THREADS = 64
KERNEL_MS = 0.01
"""What a launch adds to the machine's clock."""


@dataclass(frozen=True)
class Image:
    parameters: int
    threads: int
    run: object
    exports: tuple = ("kernel",)
    sizes: tuple = ()
    """Of the parameters, if they are typed. `run` is then given the grid, the shared memory and their bytes."""


def _look_up(scratch, table, ids, out):
    inside = (ids >= 0) & (ids < 10)
    out[:] = table[np.where(inside, ids, 0)]
    return None if inside.all() else 33


def _reverse(scratch, x, out):
    scratch[:] = x
    out[:] = scratch[::-1]


def _crash(*_):
    raise RefusedError(ILLEGAL_ADDRESS)


# The type of each view, and what to do with them all. A body returns its status if it has one.
_BODIES = {
    "add": ("fff", lambda _, x, y, out: np.copyto(out, x + y)),
    "square": ("ff", lambda _, x, out: np.copyto(out, x * x)),
    "reverse": ("ff", _reverse),
    "lookup": ("tlf", _look_up),
    "refuse": ("fff", lambda *_: 16 + 3),
    "crash": ("fff", _crash),
}


def _product(machine, device, _blocks, arguments):
    """The dims are the rows and the columns. Both factors are five deep, and stored along that axis."""
    *pointers, _, _, rows, columns = arguments
    left, right, out = (
        machine.memory(at, 4 * high * wide, device).view(np.float32).reshape(high, wide)
        for at, (high, wide) in zip(pointers, ((rows, 5), (columns, 5), (rows, columns)), strict=True)
    )
    out[:] = left @ right.T
    return KERNEL_MS


def by_hand(address, _chip):
    """The image is a kernel's name. Its one dim is the number of elements, and so is the number of blocks."""
    name = ctypes.string_at(address).decode()
    if name == "product":
        return Image(7, THREADS, _product)
    if name == "nameless":
        return Image(0, THREADS, None, ())
    if name not in _BODIES:
        raise RefusedError(INVALID_IMAGE)
    kinds, body = _BODIES[name]

    def run(machine, device, blocks, arguments):
        *pointers, scratch, status, n = arguments
        assert blocks == n
        assert scratch % GPU_ALIGNMENT == 0

        def view(at, kind):
            dtype = np.dtype(kind.replace("t", "f"))
            return machine.memory(at, (10 if kind == "t" else n) * dtype.itemsize, device).view(dtype)

        word = machine.memory(status, 4, device).view(np.int32)
        assert word[0] == 0, "the status word is not clear"
        word[0] = body(view(scratch, "f") if name == "reverse" else None, *map(view, pointers, kinds)) or 0
        return KERNEL_MS

    return Image(len(kinds) + 3, THREADS, run)


def _elf_at(address):
    """A driver is given no length, so the file's own headers must say where it ends."""
    header = ctypes.string_at(address, 64)
    assert header[:4] == b"\x7fELF"
    segments, sections = struct.unpack_from("<QQ", header, 32)
    segment, segment_count, section, section_count = struct.unpack_from("<HHHH", header, 54)
    return ctypes.string_at(address, max(segments + segment * segment_count, sections + section * section_count))


def _cubin(elf):
    """The sizes of the parameters and the size of a block, from the attributes that `ptxas` wrote."""
    assert elf["e_machine"] == "EM_CUDA"
    data, at, sizes, threads = elf.get_section_by_name(".nv.info.kernel").data(), 0, {}, None
    while at < len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        if attribute == 0x17:
            sizes[struct.unpack_from("<H", data, at + 8)[0]] = struct.unpack_from("<I", data, at + 12)[0] >> 18
        elif attribute == 0x10:
            (threads,) = struct.unpack_from("<I", data, at + 4)
        at += 4 + (length if form == 4 else 0)
    return [sizes[ordinal] for ordinal in sorted(sizes)], threads


def _hsaco(elf, chip):
    assert elf["e_machine"] == "EM_AMDGPU"
    (note,) = (note for note in elf.get_section_by_name(".note").iter_notes() if note["n_name"] == "AMDGPU")
    metadata = msgpack.unpackb(note["n_descdata"])
    assert metadata["amdhsa.target"].partition(":")[0].endswith(chip)
    (kernel,) = metadata["amdhsa.kernels"]
    given = [argument for argument in kernel[".args"] if not argument[".value_kind"].startswith("hidden")]
    return [argument[".size"] for argument in given], kernel[".max_flat_workgroup_size"]


def compiled(run, *, typed=False):
    """Loads real binaries. `run` is given a launch, after the digest of its binary."""

    def load(address, chip):
        binary = _elf_at(address)
        elf, digest = ELFFile(io.BytesIO(binary)), hashlib.sha256(binary).hexdigest()
        sizes, threads = _cubin(elf) if chip.startswith("sm_") else _hsaco(elf, chip)
        assert typed or set(sizes) == {8}
        exports = tuple(symbol.name for symbol in elf.get_section_by_name(".symtab").iter_symbols())
        return Image(len(sizes), threads, lambda *launch: run(digest, *launch), exports, tuple(sizes) * typed)

    return load


class Audit:
    """Holds each launch to the plan, with no help from the launcher's code, and runs nothing.

    A launch stamps every buffer that it writes with bytes of its own, which later reads and the outputs must find.
    """

    def __init__(self, linked):
        self.linked, self._expected, self._contents, self._stamps = linked, [], {}, 0
        for index, buffer in enumerate(linked.plan.buffers):
            if buffer.space is Space.WEIGHT:
                self._contents[index] = linked.weights[buffer.slot]
        self._expect(linked.plan.load, {})

    def expect_call(self, inputs, dimensions):
        assert not self._expected, "launches are missing"
        for index, buffer in enumerate(self.linked.plan.buffers):
            if buffer.space is Space.INPUT:
                self._contents[index] = _digest(inputs[buffer.slot])
            elif buffer.space in (Space.TEMPORARY, Space.OUTPUT):
                self._contents.pop(index, None)
        self._expect(self.linked.plan.call, dimensions)

    def check_outputs(self, outputs):
        assert not self._expected, "launches are missing"
        for index, buffer in enumerate(self.linked.plan.buffers):
            if buffer.space is Space.OUTPUT and outputs[buffer.slot].size:
                assert _digest(outputs[buffer.slot]) == self._contents[index]

    def _expect(self, launches, dimensions):
        self._dimensions = dimensions
        self._expected = [launch for launch in reversed(launches) if self._needs(launch)[0] > 0]

    def _needs(self, launch):
        report = self.linked.kernels[launch.kernel].report
        own = {f"s{i}": shapes.evaluate(dim, self._dimensions) for i, dim in enumerate(launch.dims)}
        return shapes.evaluate(report.tiles, own), shapes.evaluate(report.scratch, own), list(own.values())

    def __call__(self, binary, machine, device, blocks, arguments):
        launch = self._expected.pop()
        views, (tiles, nbytes, dims) = (*launch.reads, *launch.writes), self._needs(launch)
        scratch, status, *given = arguments[len(views) :]
        assert (binary, blocks, given) == (self.linked.kernels[launch.kernel].binary, tiles, dims)
        assert scratch % GPU_ALIGNMENT == 0
        assert not machine.memory(status, 4, device).any(), "the status word is not clear"
        machine.memory(scratch, nbytes, device).fill(0xAB)
        for place, (view, pointer) in enumerate(zip(views, arguments, strict=False)):
            offset, size = (
                shapes.evaluate(each, self._dimensions)
                for each in (view.offset, self.linked.plan.buffers[view.buffer].nbytes)
            )
            base = pointer - offset * view.dtype.itemsize
            assert base % GPU_ALIGNMENT == 0
            memory = machine.memory(base, size, device)
            if place >= len(launch.reads):
                self._stamps += 1
                memory[:] = np.full(size // 4 + 1, self._stamps, np.uint32).view(np.uint8)[:size]
                self._contents[view.buffer] = _digest(memory)
            elif size:
                assert _digest(memory) == self._contents[view.buffer], f"buffer {view.buffer} is not as it was left"
        return KERNEL_MS


def _digest(array):
    return hashlib.sha256(np.ascontiguousarray(array)).hexdigest()
