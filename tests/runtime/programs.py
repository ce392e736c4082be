"""Small programs, from kernels written in LLVM IR and plans made by hand, through the real `link` stage."""

import hashlib
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from dawn_dist.plan import codec, shapes
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.launches import Argument, Buffer, Kernel, KernelClass, Launch, Plan, Space
from dawn_dist.plan.model import (
    Dimension,
    DType,
    Example,
    Op,
    OpTable,
    Reference,
    Signature,
    StoredTensor,
    TensorSpec,
    Weights,
)
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import host
from dawn_dist.runtime.program import Program
from dawn_dist.stages import link
from dawn_dist.stages.contract import Request
from dawn_dist.targets import registry
from dawn_dist.targets.common.machine import target_machine

HOST = registry.resolve("cpu", host.architecture(), host.features())
AARCH64 = registry.resolve("cpu:aarch64", "", ())
FOREIGN = registry.resolve("cpu:x86-64-v3", "", ()) if host.architecture() == "aarch64" else AARCH64
N = shapes.symbol("n")
S0 = shapes.symbol("s0")
DTYPES = {dtype.long_name: dtype for dtype in DType}
OPS = OpTable(
    (
        Op(1, "add", "aten.add.Tensor", "", "", ()),
        Op(2, "embedding", "aten.embedding.default", "words", "model.py:12", ()),
    )
)


@dataclass(frozen=True)
class Source:
    """A kernel's body, which sees `%p0`... (the last is scratch), `%n` (its first dim) and `%tile`."""

    name: str
    pointers: int
    body: str
    declarations: str = ""
    tiles: shapes.Size = S0
    scratch: shapes.Size = 0


def elementwise(name, reads, compute, declarations=""):
    """One float for each tile: `compute` makes `%result` from `%x0`, `%x1`..."""
    places = "".join(f"%at{i} = getelementptr float, ptr %p{i}, i64 %tile\n" for i in range(reads + 1))
    loads = "".join(f"%x{i} = load float, ptr %at{i}\n" for i in range(reads))
    return Source(
        name, reads + 2, f"{places}{loads}{compute}\nstore float %result, ptr %at{reads}\nret i32 0", declarations
    )


ADD = elementwise("add", 2, "%result = fadd float %x0, %x1")
SQUARE = elementwise("square", 1, "%result = fmul float %x0, %x0")
SINE = elementwise("sine", 1, "%result = call float @sinf(float %x0)", "declare float @sinf(float)")
REVERSE = Source(
    "reverse",
    3,
    """
    %last = sub i64 %n, 1
    %mirror = sub i64 %last, %tile
    %from = getelementptr float, ptr %p0, i64 %mirror
    %to = getelementptr float, ptr %p1, i64 %tile
    %value = load float, ptr %from
    store volatile float %value, ptr %p2
    %kept = load volatile float, ptr %p2
    store float %kept, ptr %to
    ret i32 0
    """,
    scratch=4,
)
COPY = Source(
    "copy",
    3,
    """
    %bytes = mul i64 %n, 4
    call ptr @memcpy(ptr %p1, ptr %p0, i64 %bytes)
    ret i32 0
    """,
    "declare ptr @memcpy(ptr, ptr, i64)",
    tiles=1,
)
LOOK_UP = Source(
    "lookup",
    4,
    """
      %id.at = getelementptr i64, ptr %p1, i64 %tile
      %id = load i64, ptr %id.at
      %inside = icmp ult i64 %id, 10
      br i1 %inside, label %fetch, label %fault
    fetch:
      %from = getelementptr float, ptr %p0, i64 %id
      %to = getelementptr float, ptr %p2, i64 %tile
      %value = load float, ptr %from
      store float %value, ptr %to
      ret i32 0
    fault:
      ret i32 33 ; position 2, an index out of range
    """,
)


@cache
def assemble(source, target, stamped=True):
    pointers = "".join(
        f"%p{i}.at = getelementptr ptr, ptr %buffers, i64 {i}\n%p{i} = load ptr, ptr %p{i}.at\n"
        for i in range(source.pointers)
    )
    stamp = f"{target.triple} {target.chip}"
    section = f'@stamp = constant [{len(stamp)} x i8] c"{stamp}", section ".dawn.target"' if stamped else ""
    machine = target_machine(target)
    module = llvm.parse_assembly(f"""
        target triple = "{target.triple}"
        {section}
        {source.declarations}
        define i32 @kernel(ptr %buffers, ptr %dims, i64 %tile) nounwind {{
        entry:
          %n = load i64, ptr %dims
          {pointers}
          {source.body}
        }}
    """)
    module.verify()
    return machine.emit_object(module)


class Blobs(dict):
    def get(self, digest):
        return self[digest]

    def put(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self[digest] = bytes(data)
        return digest


class Builder:
    """Each method that makes a buffer returns a flat view of all of it."""

    def __init__(self, *dimensions, target=HOST):
        self.target, self.dimensions, self.blobs = target, dimensions, Blobs()
        self.specs = {Space.WEIGHT: [], Space.INPUT: [], Space.OUTPUT: []}
        self.buffers, self.weights, self.sources, self.constraints = [], [], {}, []
        self.launches = {"load": [], "call": []}

    def buffer(self, space, *shape, name=None, dtype=DType.F32):
        size, slot = shapes.product(shape), None
        if space in self.specs:
            slot = len(self.specs[space])
            self.specs[space].append(TensorSpec(name or f"{space}{slot}", dtype, shape))
        self.buffers.append(Buffer(space, size * dtype.itemsize, slot))
        return Argument(len(self.buffers) - 1, dtype, 0, (size,), (1,))

    def input(self, name, *shape, dtype=DType.F32):
        return self.buffer(Space.INPUT, *shape, name=name, dtype=dtype)

    def output(self, name, *shape, dtype=DType.F32):
        return self.buffer(Space.OUTPUT, *shape, name=name, dtype=dtype)

    def weight(self, array):
        self.weights.append(self.blobs.put(array.tobytes()))
        return self.buffer(Space.WEIGHT, *array.shape, dtype=DTYPES[array.dtype.name])

    def launch(self, source, reads, write, phase="call"):
        """Runs `source` with the size of `write` as its dim, and returns `write`."""
        self.sources[source.name] = source
        self.launches[phase].append(Launch(source.name, tuple(reads), (write,), write.shape, ((1,), (2,))))
        return write

    def plan(self):
        signature = Signature(*map(tuple, self.specs.values()), self.dimensions)
        kernels = tuple(Kernel(name, KernelClass.GENERAL) for name in self.sources)
        return Plan(
            signature, kernels, tuple(self.buffers), *map(tuple, self.launches.values()), tuple(self.constraints)
        )

    def request(self):
        records = {"partition.plan": self.plan(), "import.weights": Weights(tuple(self.weights)), "import.ops": OPS}
        for name, source in self.sources.items():
            records[f"codegen.report/{name}"] = KernelReport(source.tiles, source.scratch, "by hand", False, 0, 0)
        inputs = {part: self.blobs.put(codec.encode(record)) for part, record in records.items()}
        for name, source in self.sources.items():
            inputs[f"codegen.binary/{name}"] = self.blobs.put(assemble(source, self.target))
        return Request(inputs, self.target)

    def link(self):
        return codec.decode(self.blobs[link.run(self.request(), self.blobs)["program"]], Linked)

    def program(self, threads=2):
        return Program(self.link(), self.blobs.get, threads=threads)

    def reference(self, *examples):
        """From pairs of inputs and outputs."""

        def stored(arrays):
            return tuple(StoredTensor(DTYPES[a.dtype.name], a.shape, self.blobs.put(a.tobytes())) for a in arrays)

        return Reference(tuple(Example(stored(inputs), stored(outputs)) for inputs, outputs in examples), "numpy")


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def adder(*shape, dimensions=()):
    """`sum = x + y`"""
    builder = Builder(*dimensions)
    builder.launch(ADD, [builder.input("x", *shape), builder.input("y", *shape)], builder.output("sum", *shape))
    return builder


TABLE = floats(10, seed=7)


def embedder(target=HOST, combine=ADD):
    """Every kind of buffer, and launches at load. `embed` is the same in numpy."""
    builder = Builder(Dimension("n", 5, minimum=0), target=target)
    ids, x = builder.input("ids", N, dtype=DType.I64), builder.input("x", N)
    squared = builder.launch(SQUARE, [builder.weight(TABLE)], builder.buffer(Space.CONSTANT, 10), "load")
    packed = builder.launch(REVERSE, [squared], builder.buffer(Space.CONSTANT, 10), "load")
    rows = builder.launch(LOOK_UP, [packed, ids], builder.buffer(Space.TEMPORARY, N))
    turned = builder.launch(REVERSE, [rows], builder.buffer(Space.TEMPORARY, N))
    builder.launch(combine, [turned, x], builder.output("y", N))
    return builder


def embed(ids, x):
    return (TABLE * TABLE)[::-1][ids][::-1] + x


def embedder_inputs(n, seed=0):
    return np.random.default_rng(seed).integers(0, 10, n), floats(n, seed=seed)
