"""`tune`: holds a kernel's candidates to its default schedule, times those that match, and picks one.

The option `dims` has the values of the kernel's symbols, and `weights` the places of the reads that are weights.
`footprint` is how many bytes of weights a call goes through before it reads one again. `threads` is for a CPU.

A Triton kernel has the option `launches` in place of `weights` and `footprint`. If it takes integers, it also has
its id as `kernel`, and as inputs `import.reference` and all that `link` reads.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from dawn_dist import activity
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.program import LinkedKernel
from dawn_dist.plan.tuning import CANDIDATE, DROPPED, Trial, Tuning, checking
from dawn_dist.runtime import host
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.tune import selection
from dawn_dist.stages.tune.configurations import TritonHarness
from dawn_dist.stages.tune.harness import Harness
from dawn_dist.stages.verify import host_kernels

_Check: TypeAlias = Callable[[LinkedKernel], str | None]
"""Says how a candidate's results differ from the default's."""
_Turns: TypeAlias = Callable[[Mapping[str, LinkedKernel]], Generator[selection.Turn, None, None]]


def run(request: Request, blobs: Blobs) -> Parts:
    inputs, options, target = request.inputs, request.options, request.resolved_target
    dims = tuple(map(int, options["dims"].split()))
    threads = int(options["threads"]) if "threads" in options else None

    def compiled(prefix: str, suffix: str = "") -> LinkedKernel:
        report = codec.decode(blobs.get(inputs[f"{prefix}report{suffix}"]), KernelReport)
        return LinkedKernel(inputs[f"{prefix}binary{suffix}"], report)

    default = compiled("codegen.")
    tiles = sorted({name.partition("/")[2] for name in inputs if name.startswith(CANDIDATE)})
    dropped = {name.removeprefix(DROPPED): cause for name, cause in options.items() if name.startswith(DROPPED)}
    sound = {}
    activity.begin("run the default")
    is_triton = "launches" in options
    with (
        _triton(request, blobs, default) if is_triton else _contraction(request, blobs, default, dims, threads) as tools
    ):
        check, turns = tools
        for tile in tiles:
            activity.begin(checking(tile))
            if difference := check(candidate := compiled(CANDIDATE, f"/{tile}")):
                dropped[tile] = f"it differs from the default: {difference}"
            else:
                sound[tile] = candidate
        activity.begin("time")
        kernels = sound | dict.fromkeys((selection.DEFAULT, selection.TWIN), default)
        found = selection.choose(list(sound), lambda names: turns({name: kernels[name] for name in names}))
    trials = (*found.trials, *(Trial(tile, dropped=cause) for tile, cause in sorted(dropped.items())))
    hardware = host.describe_for(target, threads)
    tuning = Tuning(hardware, dims, default.report.schedule, found.default_ms, found.noise, found.winner, trials)
    return {"report": blobs.put(codec.encode(tuning))}


@contextmanager
def _contraction(
    request: Request, blobs: Blobs, default: LinkedKernel, dims: tuple[int, ...], threads: int | None
) -> Iterator[tuple[_Check, _Turns]]:
    kernel, options = host_kernels.read(blobs.get(request.inputs["partition.kernel"]).decode()), request.options
    harness = Harness(kernel, dims, request.resolved_target, blobs.get, threads)
    weights, footprint = tuple(map(int, options["weights"].split())), int(options["footprint"])

    def check(candidate: LinkedKernel) -> str | None:
        with harness.alone(candidate) as other:
            return harness.difference(harness.answers(other), expected)

    # It stays loaded, since a GPU's context would otherwise be made again for each candidate.
    with harness.alone(default) as program:
        expected = harness.answers(program)
        yield check, lambda kernels: harness.turns(kernels, weights, footprint)


@contextmanager
def _triton(request: Request, blobs: Blobs, default: LinkedKernel) -> Iterator[tuple[_Check, _Turns]]:
    with ExitStack() as stack:
        harness = TritonHarness(request, blobs, stack)
        expected = harness.expected(default)
        yield lambda candidate: harness.difference(harness.answers(candidate), expected), harness.turns
