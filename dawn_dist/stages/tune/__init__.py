"""`tune`: holds a kernel's candidates to its default schedule, times those that match, and picks one.

The option `dims` has the values of the kernel's symbols, and `weights` the places of the reads that are weights.
`footprint` is how many bytes of weights a call goes through before it reads one again. `threads` is for a CPU.
"""

from dawn_dist import activity
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import KernelReport
from dawn_dist.plan.program import LinkedKernel
from dawn_dist.plan.tuning import CANDIDATE, DROPPED, Trial, Tuning, checking
from dawn_dist.runtime import host
from dawn_dist.stages.contract import Blobs, Parts, Request
from dawn_dist.stages.tune import selection
from dawn_dist.stages.tune.harness import Harness
from dawn_dist.stages.verify import host_kernels


def run(request: Request, blobs: Blobs) -> Parts:
    inputs, options, target = request.inputs, request.options, request.resolved_target
    dims, weights = (tuple(map(int, options[name].split())) for name in ("dims", "weights"))
    threads = int(options["threads"]) if "threads" in options else None
    harness = Harness(
        host_kernels.read(blobs.get(inputs["partition.kernel"]).decode()), dims, target, blobs.get, threads
    )

    def compiled(prefix: str, suffix: str = "") -> LinkedKernel:
        report = codec.decode(blobs.get(inputs[f"{prefix}report{suffix}"]), KernelReport)
        return LinkedKernel(inputs[f"{prefix}binary{suffix}"], report)

    default = compiled("codegen.")
    tiles = sorted({name.partition("/")[2] for name in inputs if name.startswith(CANDIDATE)})
    dropped = {name.removeprefix(DROPPED): cause for name, cause in options.items() if name.startswith(DROPPED)}
    sound = {}
    activity.begin("run the default")
    # It stays loaded, since a GPU's context would otherwise be made again for each candidate.
    with harness.alone(default) as program:
        expected = harness.answers(program)
        for tile in tiles:
            activity.begin(checking(tile))
            with harness.alone(candidate := compiled(CANDIDATE, f"/{tile}")) as other:
                difference = harness.difference(harness.answers(other), expected)
            if difference:
                dropped[tile] = f"it differs from the default: {difference}"
            else:
                sound[tile] = candidate
        activity.begin("time")
        kernels = sound | dict.fromkeys((selection.DEFAULT, selection.TWIN), default)
        found = selection.choose(
            list(sound), lambda names: harness.turns({n: kernels[n] for n in names}, weights, int(options["footprint"]))
        )
    trials = (*found.trials, *(Trial(tile, dropped=cause) for tile, cause in sorted(dropped.items())))
    hardware = host.describe_for(target, threads)
    tuning = Tuning(hardware, dims, default.report.schedule, found.default_ms, found.noise, found.winner, trials)
    return {"report": blobs.put(codec.encode(tuning))}
