"""Runs a linked `cpu:aarch64` program under QEMU: its load and call launches, through its own pool, on two threads."""

import io
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from dawn_dist.plan import codec
from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import OpTable
from dawn_dist.runtime import kv_caches, layout, validation
from dawn_dist.runtime.cpu.tables import Template
from dawn_dist.runtime.faults import LaunchFailedError
from dawn_dist.runtime.inputs import bind, gather

QEMU, COMPILER, LINKER = "qemu-aarch64", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld"
SYSROOT = Path("/usr/aarch64-linux-gnu")
PRIVATE, GIVEN, WANTED = range(3)


def available():
    """Why AArch64 programs cannot be run here, or None if they can."""
    if all(map(shutil.which, (QEMU, COMPILER, LINKER))) and (SYSROOT / "include/stdio.h").exists():
        return None
    return "needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"


def run(linked, read, inputs):
    """The program's outputs, as a list. A kernel's fault raises what the runtime would."""
    plan = linked.plan
    arrays = gather(plan.signature.inputs, inputs, {})
    sizes = validation.Sizes(bind(plan.signature, tuple(array.shape for array in arrays)))
    validation.check(linked)
    validation.Bounds(plan, plan.call).check(sizes)
    with tempfile.TemporaryDirectory() as folder:
        binaries = (linked.pool, *(kernel.binary for kernel in linked.kernels.values()))
        libraries = [_library(Path(folder, str(index)), read(binary)) for index, binary in enumerate(binaries)]
        command = [QEMU, "-L", SYSROOT, Path(_driver_folder().name, "driver"), *libraries]
        results = io.BytesIO(_execute(command, _image(linked, read, arrays, sizes), folder))

    phase, status, launch = struct.unpack("<QII", results.read(16))
    if status:
        failure = LaunchFailedError((plan.load, plan.call)[phase][launch], status)
        raise failure.explain(codec.decode(read(linked.ops), OpTable))
    data = {buffer.slot: results.read(sizes[buffer.nbytes]) for buffer in plan.buffers if buffer.space is Space.OUTPUT}
    axes = {append.output: append.axis for append in plan.appends}
    return [
        kv_caches.arranged(np.frombuffer(data[slot], form.dtype), form.shape, axes.get(slot, 0)).copy()
        for slot, form in enumerate(layout.output_forms(plan, sizes))
    ]


def _image(linked, read, arrays, sizes):
    parts = [struct.pack("<q", len(linked.plan.buffers))]
    for buffer in linked.plan.buffers:
        role, content = WANTED if buffer.space is Space.OUTPUT else PRIVATE, b""
        if buffer.space is Space.WEIGHT:
            role, content = GIVEN, read(linked.weights[buffer.slot])
        elif buffer.space is Space.INPUT:
            array = arrays[buffer.slot]
            role, content = GIVEN, array.astype(array.dtype.newbyteorder("<")).tobytes()
        parts += struct.pack("<qq", sizes[buffer.nbytes], role), content
    for launches in (linked.plan.load, linked.plan.call):
        table = Template(linked, launches).fill(sizes)
        parts += struct.pack("<qqq", len(launches), table.scratch, table.words.size), table.words.tobytes()
    return b"".join(parts)


def _library(stem, binary):
    """Each object becomes a library of its own, since every kernel exports the same name."""
    stem.with_suffix(".o").write_bytes(binary)
    _execute([LINKER, "-shared", stem.with_suffix(".o"), "-o", stem.with_suffix(".so")])
    return stem.with_suffix(".so")


@cache
def _driver_folder():
    folder = tempfile.TemporaryDirectory()
    source = Path(__file__).with_suffix(".c")
    _execute([COMPILER, "-O1", source, "-o", Path(folder.name, "driver"), "-Wl,--no-as-needed", "-lm"])
    return folder


def _execute(command, data=b"", folder=None):
    done = subprocess.run(command, input=data, capture_output=True, cwd=folder, timeout=900, check=False)
    assert done.returncode == 0, f"{command[0]} ended with status {done.returncode}: {done.stderr.decode()}"
    return done.stdout
