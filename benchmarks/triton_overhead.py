"""CPU time to compile the example Triton kernels: with Triton alone, and with Dawn's front end and stages around it.

Both run in this process, warm, with their child processes counted. Neither side includes PyTorch's export, the
reference run or the store.
"""

import hashlib
import os
import resource
import sys
import tempfile
from pathlib import Path
from unittest import mock

NAMES = ("vector_add", "softmax", "layer_norm", "matmul", "descriptor_matmul", "attention")
TARGETS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx90a", "rocm:gfx942")


class Blobs(dict):
    def put(self, data):
        self[digest := hashlib.sha256(data).hexdigest()] = bytes(data)
        return digest


def launch_of(name):
    """The kernel that an example launches, with its arguments."""
    import triton_models
    from triton.runtime.jit import JITFunction

    model, inputs = getattr(triton_models, name)()
    with mock.patch.object(JITFunction, "run", autospec=True) as run:
        model(*inputs)
    (kernel, *args), kwargs = run.call_args
    return kernel, args, {key: value for key, value in kwargs.items() if key not in ("grid", "warmup")}


def compiler_for(name, target):
    """What Triton's launcher does on a GPU, short of launching."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    (kernel, args, kwargs), (kind, chip) = launch_of(name), target.split(":")
    gpu = GPUTarget("cuda", int(chip.removeprefix("sm_")), 32) if kind == "cuda" else GPUTarget("hip", chip, 64)
    backend, kwargs = make_backend(gpu), {**kwargs, "enable_fp_fusion": True}

    def compiled():
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, *bound)
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            return triton.compile(ASTSource(kernel, *source), gpu, vars(options))

    return compiled


def dawn_for(name, target):
    import triton

    from dawn_dist.frontends.pytorch.triton.ttir import Reader
    from dawn_dist.stages import triton_kernels
    from dawn_dist.stages.contract import Request
    from dawn_dist.targets.gpu.chips import CHIPS
    from dawn_dist.targets.triton.texts import Header

    launch = launch_of(name)

    def compiled():
        (kernel, _, options), blobs = Reader().read(*launch), Blobs()
        digest = blobs.put(Header(triton.__version__, options, True).above(kernel.text).encode())
        for stage, given in (("schedule", "partition.kernel"), ("llvm", "schedule.ir"), ("codegen", "llvm.ir")):
            digest = getattr(triton_kernels, stage)(Request({given: digest}, CHIPS[target].target), blobs).get("ir")

    return compiled


def cpu_seconds(work):
    def so_far():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start = so_far()
    work()
    return so_far() - start


def main():
    print("target       Triton    Dawn  ratio")
    for target in TARGETS:
        sides = [[make(name, target) for name in NAMES] for make in (compiler_for, dawn_for)]
        for side in sides:
            side[0]()
        alone, dawn = (sum(map(cpu_seconds, side)) for side in sides)
        print(f"{target:12} {alone:5.2f} s {dawn:5.2f} s {dawn / alone:6.2f}")


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        main()
