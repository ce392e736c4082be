"""Times a kit's models beside PyTorch on the GPU, and its attention kernels beside PyTorch's.

PYTHONPATH=KIT python benchmarks/gpu_peers.py KIT [--rounds N]

The kit is built from `examples/architectures.toml` and `examples/operators.toml`. This needs PyTorch with a GPU and
`transformers`, and none of Dawn's compiler.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from dawn_dist.plan.launches import KernelClass
from dawn_dist.runtime import archive, comparison
from dawn_dist.runtime.check import thin
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.reference import read_tensors

EXAMPLES = Path(__file__).parents[1] / "examples"
TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CALLS = 30
SAME_MODEL = 0.05
"""An engine whose first output is further than this from the reference is not running the same model."""


def entries(zoo: str, kit: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for name, entry in tomllib.loads((EXAMPLES / zoo).read_text())["models"].items():
        yield from ((path, entry) for path in kit.glob(f"programs/*/{name}{thin.SUFFIX}"))


def built(entry: dict[str, Any]) -> tuple[torch.nn.Module, Any, torch.dtype]:
    sys.path.insert(0, str(EXAMPLES))
    file, _, function = entry["source"].partition(".py:")
    module, inputs = getattr(importlib.import_module(file), function)()
    dtype = TYPES[entry.get("dtype", "f32")]
    return module.to("cuda", dtype), pytree.tree_map(lambda tensor: tensor.cuda(), inputs), dtype


@contextmanager
def loaded(path: Path) -> Iterator[tuple[Program, np.ndarray]]:
    """The program, and the checksum of its reference's first output."""
    with archive.opened(path) as file, Program(file.linked(), thin.reader(file), outputs_on_device=True) as program:
        yield program, read_tensors(file.reference().examples[0].outputs, file.read)[0]


def graphed(call: Callable[[], Any]) -> Callable[[], Any]:
    """With no copy of inputs or outputs, which is less than any caller with new inputs must do."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    return lambda: graph.replay() or outputs


def microseconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def time_model(path: Path, entry: dict[str, Any], rounds: int, ready: Any, turn: Any) -> dict[str, float]:
    """Each model is prepared in a process of its own. They are timed one at a time, once all are ready."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1)
    try:
        module, inputs, dtype = built(entry)
        cast = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
        compiled = torch.compile(module, mode="reduce-overhead")
        with torch.inference_mode(), loaded(path) as (program, expected):
            engines = {"Dawn": lambda: program(**inputs), "Inductor": lambda: compiled(**cast)}
            engines["eager"] = lambda: module(**cast)
            for name, call in engines.items():
                for _ in range(4):
                    first = pytree.tree_leaves(call())[0]
                got = thin.checksum(torch.from_dlpack(first).float().cpu().numpy())
                if mismatch := comparison.compare(got, expected, SAME_MODEL).mismatch:
                    raise RuntimeError(f"{name} is wrong on {path.stem}: {mismatch}")
            ready.wait()
            with turn:
                times = [{name: microseconds(call) for name, call in engines.items()} for _ in range(rounds)]
            ready.wait()
    except BaseException:
        ready.abort()
        raise
    return {name: statistics.median(each[name] for each in times) for name in engines}


def time_attention(path: Path, entry: dict[str, Any]) -> dict[str, float]:
    """The kernel alone, by the device's clock, without the launches that convert its inputs."""
    module, inputs, dtype = built(entry)
    cast = [tensor.to(dtype) for tensor in inputs]
    with loaded(path) as (program, _):
        plan = program.linked.plan
        place = [plan.kernel(launch.kernel).kind for launch in plan.call].index(KernelClass.ATTENTION)
        times = {"Dawn": statistics.median(program.time_launches(*inputs)[place] for _ in range(9)) * 1e6}
    for name, backend in {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}.items():
        with suppress(RuntimeError), sdpa_kernel(backend):  # This build of PyTorch may lack it.
            replay = graphed(lambda: [module(*cast) for _ in range(CALLS)])
            times[name] = microseconds(replay) / CALLS
    return times


def report(rows: dict[str, dict[str, float]]) -> None:
    ratios = []
    for name, times in rows.items():
        ratios.append(times["Dawn"] / min(time for engine, time in times.items() if engine != "Dawn"))
        print(f"{name:28}", *(f"{engine} {time:6.0f} us " for engine, time in times.items()), f"{ratios[-1]:.2f}x")
    if ratios:
        print(f"Dawn takes {statistics.geometric_mean(ratios):.2f}x the time of the fastest peer\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kit", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    report({p.stem: time_attention(p, e) for p, e in entries("operators.toml", options.kit) if "attention" in p.stem})
    if models := list(entries("architectures.toml", options.kit)):
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager, context.Pool(len(models)) as pool:
            shared = options.rounds, manager.Barrier(len(models)), manager.Lock()
            times = pool.starmap(time_model, [(*model, *shared) for model in models], chunksize=1)
        for dtype in TYPES:
            pairs = zip(models, times, strict=True)
            report({path.stem: each for (path, entry), each in pairs if entry.get("dtype", "f32") == dtype})


if __name__ == "__main__":
    main()
