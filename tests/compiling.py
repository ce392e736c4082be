"""Takes a module through the stages in this process, with no store, and compares its program with PyTorch."""

import ctypes
import hashlib
import importlib
import mmap
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

from dawn_dist.plan import codec
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import Reference
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import comparison, host
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.simulator.device import Simulator
from dawn_dist.stages import import_
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import STAGES
from dawn_dist.targets.cpu import chips
from dawn_dist.targets.gpu.chips import CHIPS as GPUS
from tests import aarch64

TARGETS = {name: chip.target for name, chip in (chips.CHIPS | GPUS).items()}
HERE = next(name for name, chip in chips.CHIPS.items() if host.why_not(chip.target) is None)
VENDORS = ("cuda:sm_80", "rocm:gfx90a")
"""Their programs run in the simulator."""
DEVICES = (*dict.fromkeys([HERE, "x86-64-v3" if HERE == "x86-64-v4" else HERE]), *VENDORS)
"""LLVM lowers masks in other ways without AVX-512, so a machine that has it tries AVX2 as well."""


class Blobs(dict):
    def put(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self[digest] = bytes(data)
        return digest


class Function(torch.nn.Module):
    """`weights` are passed before the inputs."""

    def __init__(self, function, weights=()):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(w, requires_grad=False) for w in weights)

    def forward(self, *inputs):
        return self.function(*self.weights, *inputs)


@dataclass
class Compiled:
    blobs: Blobs
    parts: dict
    linked: Linked

    def text(self, part):
        return self.blobs[self.parts[part]].decode()

    @property
    def launched(self):
        """The class and the report of each launch of a call."""
        kinds = {kernel.id: kernel.kind for kernel in self.linked.plan.kernels}
        return [(kinds[each.kernel], self.linked.kernels[each.kernel].report) for each in self.linked.plan.call]

    def simulator(self):
        return Simulator({name: self.text(f"llvm.ir/{name}") for name in self.linked.kernels}, self.linked.target.chip)

    @cached_property
    def _narrowed(self):
        """The same LLVM IR in this CPU's instructions, which tests a wider chip's schedules, not its machine code."""
        parts, here = dict(self.parts), TARGETS[HERE]
        for name in self.linked.kernels:
            made = run_stage("codegen", {"llvm.ir": parts[f"llvm.ir/{name}"]}, self.blobs, here)
            parts |= {f"{part}/{name}": digest for part, digest in made.items()}
        return codec.decode(self.blobs[run_stage("link", parts, self.blobs, here)["link.program"]], Linked)

    def __call__(self, *inputs):
        arrays = [np.asarray(tensor) for tensor in inputs]
        if self.linked.target.kind != "cpu":
            with Program(self.linked, self.blobs.get, driver=self.simulator()) as program:
                outputs = program(*arrays)
            return list(outputs) if isinstance(outputs, tuple) else [outputs]
        is_foreign = host.why_not(self.linked.target)
        if is_foreign and self.linked.target == TARGETS["aarch64"]:
            return aarch64.run(self.linked, self.blobs.get, arrays)
        with Program(self._narrowed if is_foreign else self.linked, self.blobs.get) as program:
            program(*(fenced(array, at_end=False) for array in arrays))
            outputs = program(*(fenced(array, at_end=True) for array in arrays))
        return list(outputs) if isinstance(outputs, tuple) else [outputs]


def fenced(array, at_end):
    """A copy that touches a page which nothing may read, so that a stray load ends the tests."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def why_not(chip):
    """Why programs for a chip cannot be run here: directly, under QEMU, or in narrower instructions."""
    reason = host.why_not(chips.CHIPS[chip].target)
    if reason and chip == "aarch64":
        return aarch64.available()
    return None if HERE.startswith("x86") else reason


def run_stage(name, parts, blobs, target=None, options=()):
    """Returns the stage's parts under their full names."""
    stage = STAGES[name]
    inputs = {part: digest for part, digest in parts.items() if part.partition("/")[0] in stage.reads}
    made = importlib.import_module(stage.module).run(Request(inputs, target, dict(options)), blobs)
    return {f"{name}.{part}": digest for part, digest in made.items()}


@cache
def _kernel(text, target, options):
    blobs = Blobs()
    parts = {"partition.kernel": blobs.put(text)}
    for stage in ("schedule", "llvm", "codegen"):
        parts |= run_stage(stage, parts, blobs, target, options)
    return {part: blobs[digest] for part, digest in parts.items()}


def finish(parts, blobs, chip=HERE, edit=lambda text: text, **options):
    """The stages after `import`. `edit` may change each kernel's text, and `options` are for `schedule`."""
    return finish_linalg(parts | run_stage("linalg", parts, blobs), blobs, chip, edit, **options)


def finish_linalg(parts, blobs, chip=HERE, edit=lambda text: text, **options):
    target = TARGETS[chip]
    parts = parts | run_stage("partition", parts, blobs, target)
    for kernel in codec.decode(blobs[parts["partition.plan"]], Plan).kernels:
        text = edit(blobs[parts[f"partition.kernel/{kernel.id}"]].decode()).encode()
        parts |= {
            f"{part}/{kernel.id}": blobs.put(data) for part, data in _kernel(text, target, (*options.items(),)).items()
        }
    parts |= run_stage("link", parts, blobs, target)
    return Compiled(blobs, parts, codec.decode(blobs[parts["link.program"]], Linked))


def imported(module, inputs, dynamic_shapes=None):
    blobs = Blobs()
    made = import_.import_live(module, tuple(inputs), dynamic_shapes, blobs)
    return {f"import.{part}": digest for part, digest in made.items()}, blobs


def assert_matches(compiled, module, inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module.eval()(*inputs))
    for got, wanted in zip(compiled(*inputs), expected, strict=True):
        mismatch = comparison.compare(got, wanted.numpy()).mismatch
        assert mismatch is None, f"on {compiled.linked.target.chip}, {mismatch}"


def check(module, *inputs, weights=(), chip=HERE, dynamic_shapes=None, **options):
    """Compiles a module or a function for a chip, or for each of several, and holds it to PyTorch's answer."""
    if not isinstance(module, torch.nn.Module):
        module, dynamic_shapes = Function(module, weights), dynamic_shapes and (dynamic_shapes,)
    parts, blobs = imported(module, inputs, dynamic_shapes)
    for each in [chip] if isinstance(chip, str) else chip:
        compiled = finish(parts, blobs, each, **options)
        assert_matches(compiled, module, inputs)
    return compiled


def reference(parts, blobs):
    """The outputs that `verify` would want for the first example."""
    return read_tensors(codec.decode(blobs[parts["import.reference"]], Reference).examples[0].outputs, blobs.get)
