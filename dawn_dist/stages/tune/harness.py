"""Small programs around one kernel, on seeded inputs. They run on the runtime's own threads or device."""

import math
import random
from collections.abc import Callable, Collection, Generator, Mapping, Sequence

import numpy as np

from dawn_dist.plan import codec
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Argument, Buffer, Kernel, KernelClass, Launch, Plan, Space
from dawn_dist.plan.model import Digest, DType, OpTable, Signature, TensorSpec
from dawn_dist.plan.program import VERSION, Linked, LinkedKernel
from dawn_dist.runtime import comparison
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.tensors import Array
from dawn_dist.stages.verify import views
from dawn_dist.stages.verify.host_kernels import HostKernel
from dawn_dist.stages.verify.views import View
from dawn_dist.targets.cpu import pool

_MOST_COPIES = 1024
"""Each is a launch. Weights so small that these stay in a cache take little time to read anyway."""
_FEWEST_TURNS = 3
"""In a call, so that no kernel always follows the same other."""


class Harness:
    def __init__(
        self,
        kernel: HostKernel,
        dims: tuple[int, ...],
        target: Target,
        read: Callable[[Digest], bytes],
        threads: int | None,
    ) -> None:
        self._kernel, self._dims, self._target, self._read, self._threads = kernel, dims, target, read, threads
        *self._reads, self._written = (View.of(memory, dims) for memory in kernel.views)
        seeded = np.random.default_rng(0)
        self._examples = [[view.noise(seeded, span) for view in self._reads] for span in views.SPANS]
        self._specs = tuple(_bytes_of(f"read{place}", view) for place, view in enumerate(self._reads))
        self._own = {"ops": codec.encode(OpTable(()))}
        """Blobs that are in no store."""
        self._own |= {spec.name: data.tobytes() for spec, data in zip(self._specs, self._examples[0], strict=True)}
        self._own |= {"pool": pool.compile_pool(target)} if target.kind == "cpu" else {}

    def alone(self, kernel: LinkedKernel) -> Program:
        """Takes the bytes of each read, and returns those of the result."""
        buffers = [Buffer(Space.INPUT, view.nbytes, slot) for slot, view in enumerate(self._reads)]
        buffers.append(Buffer(Space.OUTPUT, self._written.nbytes, 0))
        signature = Signature((), self._specs, (_bytes_of("result", self._written),))
        return self._program({"only": kernel}, signature, buffers, [self._launch("only", range(len(buffers)))])

    def answers(self, program: Program) -> list[Array]:
        """The calls share their output's memory, so an element that is never written cannot be right in both."""
        return [self._written.over(program(*example)).copy() for example in self._examples]

    def difference(self, got: Sequence[Array], expected: Sequence[Array]) -> str | None:
        numbers = (map(self._written.numbers, pair) for pair in zip(got, expected, strict=True) if _differ(*pair))
        found = (views.mismatch(self._kernel, ours, theirs, comparison.TOLERANCE) for ours, theirs in numbers)
        return next(filter(None, found), None)

    def turns(
        self, kernels: Mapping[str, LinkedKernel], weights: Collection[int], footprint: int
    ) -> Generator[dict[str, float], None, None]:
        """The seconds of one launch of each, again and again.

        As in a model, a launch follows another kernel and finds its other inputs in a cache, whereas its copy of the
        weights was last read `footprint` bytes ago.
        """
        count, nbytes = len(kernels), sum(self._reads[place].nbytes for place in weights)
        copies = min(max(1, math.ceil(footprint / nbytes)), _MOST_COPIES) if nbytes else 1
        # A call is whole turns and goes through every copy equally often, which takes fewest launches in this way.
        copies -= copies % count if copies > count else 0
        turns = math.lcm(copies, count) // count
        shuffled = random.Random(0).sample
        order = [n for _ in range(turns * math.ceil(_FEWEST_TURNS / turns)) for n in shuffled(list(kernels), count)]

        # All the reads are weights of the plan, which puts them where a model's temporaries would be: aligned, on huge
        # pages, and on a GPU not copied in each call.
        buffers, launches = [Buffer(Space.TEMPORARY, self._written.nbytes)], []
        numbers: dict[tuple[int, int], int] = {}
        for step, name in enumerate(order):
            places = [(place, step % copies if place in weights else 0) for place in range(len(self._reads))]
            for place, copy in places:
                if numbers.setdefault((place, copy), len(buffers)) == len(buffers):
                    buffers.append(Buffer(Space.WEIGHT, self._reads[place].nbytes, place))
            launches.append(self._launch(name, [*(numbers[each] for each in places), 0]))
        with self._program(kernels, Signature(self._specs, (), ()), buffers, launches) as program:
            while True:
                timed = list(zip(order, program.time_launches(), strict=True))
                yield from (dict(timed[start : start + count]) for start in range(0, len(timed), count))

    def _launch(self, kernel: str, buffers: Sequence[int]) -> Launch:
        pairs = zip(buffers, (*self._reads, self._written), strict=True)
        *reads, written = (Argument(buffer, view.dtype, 0, view.shape, view.strides) for buffer, view in pairs)
        return Launch(kernel, tuple(reads), (written,), self._dims, ())

    def _program(
        self,
        kernels: Mapping[str, LinkedKernel],
        signature: Signature,
        buffers: Sequence[Buffer],
        launches: Sequence[Launch],
    ) -> Program:
        listed = tuple(Kernel(name, KernelClass.CONTRACTION) for name in kernels)
        plan, weights = Plan(signature, listed, tuple(buffers), (), tuple(launches)), signature.weights
        threads = "pool" if "pool" in self._own else None
        linked = Linked(VERSION, self._target, plan, kernels, threads, tuple(w.name for w in weights), "ops")
        return Program(linked, lambda n: self._own[n] if n in self._own else self._read(n), threads=self._threads)


def _bytes_of(name: str, view: View) -> TensorSpec:
    return TensorSpec(name, DType.U8, (view.nbytes,))


def _differ(got: Array, expected: Array) -> bool:
    """Most tiles add in the same order, and comparing bits is far quicker than measuring an error."""
    return not np.array_equal(got, expected)
