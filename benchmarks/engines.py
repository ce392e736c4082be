"""The engines that peers.py races. Each lives in a process of its own, and imports its library only when it loads."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from time_engine import median_ms

import dawn_dist
from dawn_dist.runtime import comparison, host
from dawn_dist.runtime.tensors import Array

Call = Callable[[], Sequence[Array]]
Inputs = dict[str, Array]
INPUTS, OUTPUTS = "inputs.npz", "outputs.npz"


@dataclass(frozen=True)
class Entrant:
    """One engine with one choice of settings."""

    engine: str
    setting: str
    argument: str
    """Its file, or the model's source as JSON."""
    cache: str = ""
    device: str = "cpu"


@dataclass(frozen=True)
class Start:
    seconds: float
    """From before its library is imported to its first result."""
    peak_mib: float


def _dawn(entrant: Entrant, inputs: Inputs) -> Call:
    program = dawn_dist.load(entrant.argument)
    return lambda: result if isinstance(result := program(*inputs.values()), tuple) else [result]


def _onnx_runtime(entrant: Entrant, inputs: Inputs) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.inter_op_num_threads = host.threads(), 1
    session = ort.InferenceSession(entrant.argument, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {spec.name: inputs[spec.name] for spec in session.get_inputs()})


def _iree(entrant: Entrant, inputs: Inputs) -> Call:
    from iree import runtime

    runtime.flags.parse_flags(f"--task_topology_group_count={host.threads()}")
    config = runtime.Config("local-task" if host.threads() > 1 else "local-sync")
    loaded = runtime.VmModule.mmap(config.vm_instance, entrant.argument)
    name = next(name for name in loaded.function_names if not name.startswith("__") and "$" not in name)
    function = runtime.load_vm_module(loaded, config)[name]
    arguments = [runtime.asdevicearray(config.device, array) for array in inputs.values()]

    def call() -> list[Array]:
        result = function(*arguments)
        return [array.to_host() for array in (result if isinstance(result, tuple | list) else [result])]

    return call


def _pytorch(entrant: Entrant, inputs: Inputs, *, compiled: bool = False) -> Call:
    os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TORCHINDUCTOR_FREEZING"] = entrant.cache, "1"
    import torch
    from export_onnx import flat

    torch.set_num_threads(host.threads())
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    module = flat(entrant.argument).to(entrant.device)
    tensors = [torch.tensor(array) for array in inputs.values()]
    if entrant.setting == "channels last":
        module = module.to(memory_format=torch.channels_last)
        tensors = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    function = torch.compile(module) if compiled else module
    return lambda: [y.cpu().numpy() for y in function(*(x.to(entrant.device) for x in tensors))]


def _xla(entrant: Entrant, inputs: Inputs) -> Call:
    import jax

    from dawn_dist.frontends import building, sources

    function, _ = building.build(sources.Source.from_options(json.loads(entrant.argument)))
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(function(*inputs.values()))]


LOADERS: dict[str, Callable[[Entrant, Inputs], Call]] = {
    "Dawn": _dawn,
    "ONNX Runtime": _onnx_runtime,
    "IREE": _iree,
    "Inductor": partial(_pytorch, compiled=True),
    "PyTorch": _pytorch,
    "XLA": _xla,
}


class Engine:
    def __init__(self, entrant: Entrant, example: Path) -> None:
        self.entrant, self.example = entrant, example

    def start(self) -> tuple[float, float]:
        """Loads it, and holds it to the framework's answers."""
        inputs, begun = dict(np.load(self.example / INPUTS)), time.perf_counter()
        self.call = LOADERS[self.entrant.engine](self.entrant, inputs)
        outputs = self.call()
        started = time.perf_counter() - begun, memory_mib("VmHWM")
        expected = np.load(self.example / OUTPUTS).values()
        for number, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if mismatch := comparison.compare(got, wanted).mismatch:
                raise ValueError(f"output {number} is wrong: {mismatch}")
        return started

    def turn(self, seconds: float) -> float:
        self.call()  # Its threads are asleep, and its weights out of the caches.
        return median_ms(self.call, seconds)

    def arithmetic(self) -> int:
        """PyTorch's count of the operations in the model's products and convolutions."""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.call()
        return int(counter.get_total_flops())


def serve(entrant: str, example: str) -> None:
    """Each line names a method of `Engine`, and gets its result or its error. Other output goes to standard error."""
    engine, answers = Engine(Entrant(**json.loads(entrant)), Path(example)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for method, *arguments in map(json.loads, sys.stdin):
        try:
            answer = getattr(engine, method)(*arguments), None
        except Exception as error:
            answer = None, f"{type(error).__name__}: {error}".splitlines()[0]
        print(json.dumps(answer), file=answers, flush=True)


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    serve(*sys.argv[1:])
