"""The engines that peers.py times. Each lives in a process of its own, and imports its library only when it loads."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from time_engine import median_ms

import dawn_dist
from dawn_dist.runtime import host
from dawn_dist.runtime.tensors import Array

Call = Callable[[], Sequence[Array]]
Inputs = dict[str, Array]
LONG = 2.0
"""Seconds."""
MODES = ("reduce-overhead", "max-autotune")
"""The settings of Inductor that are modes of `torch.compile`."""


@dataclass(frozen=True)
class EngineConfig:
    """One engine with one choice of settings."""

    engine: str
    setting: str
    argument: str
    """Its file, or the model's source as JSON."""
    cache: str = ""
    device: str = "cpu"
    dimensions: dict[str, int] = field(default_factory=dict)
    """The sizes that an ONNX file leaves open."""


def _dawn(config: EngineConfig, inputs: Inputs) -> Call:
    program = dawn_dist.load(config.argument)
    return lambda: result if isinstance(result := program(*inputs.values()), tuple) else [result]


def _onnx_runtime(config: EngineConfig, inputs: Inputs) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.inter_op_num_threads = host.threads(), 1
    for name, size in config.dimensions.items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(config.argument, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {spec.name: inputs[spec.name] for spec in session.get_inputs()})


def _openvino(config: EngineConfig, inputs: Inputs) -> Call:
    import openvino

    core = openvino.Core()
    model = core.read_model(config.argument)
    given = {port.any_name: inputs[port.any_name] for port in model.inputs}
    model.reshape({name: list(array.shape) for name, array in given.items()})
    # Left alone, it computes in bfloat16 where the chip can.
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": host.threads(),
    }
    # It would take two virtual cores of one physical core for one.
    request = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True}).create_infer_request()
    return lambda: list(request.infer(given, share_inputs=True, share_outputs=True).values())


def _iree(config: EngineConfig, inputs: Inputs) -> Call:
    from iree import runtime

    # A worker's default stack is smaller than what `preparing` lets IREE's compiler put there.
    runtime.flags.parse_flags(f"--task_topology_group_count={host.threads()}", "--task_worker_stack_size=1048576")
    device = runtime.Config("local-task" if host.threads() > 1 else "local-sync")
    loaded = runtime.VmModule.mmap(device.vm_instance, config.argument)
    name = next(name for name in loaded.function_names if not name.startswith("__") and "$" not in name)
    function = runtime.load_vm_module(loaded, device)[name]
    arguments = [runtime.asdevicearray(device.device, array) for array in inputs.values()]

    def call() -> list[Array]:
        result = function(*arguments)
        return [array.to_host() for array in (result if isinstance(result, tuple | list) else [result])]

    return call


def _pytorch(config: EngineConfig, inputs: Inputs, *, compiled: bool = False) -> Call:
    os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TORCHINDUCTOR_FREEZING"] = config.cache, "1"
    import torch
    from export_onnx import flat

    from dawn_dist.frontends.pytorch.precision import widened

    torch.set_num_threads(host.threads())
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    module = flat(config.argument).to(config.device)
    tensors = [torch.tensor(array) for array in inputs.values()]
    if config.setting == "channels last":
        module = module.to(memory_format=torch.channels_last)
        tensors = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    mode = config.setting if config.setting in MODES else None
    function = torch.compile(module, mode=mode) if compiled else module

    def call() -> list[Array]:
        """From the host to the host and in the source's types, as a call of Dawn's is."""
        arguments = (x.to(config.device, own.dtype) for x, own in zip(tensors, module.call.tensors, strict=True))
        return [widened(y).cpu().numpy() for y in function(*arguments)]

    return call


def _xla(config: EngineConfig, inputs: Inputs) -> Call:
    import jax

    from dawn_dist.frontends import building, sources

    function, _ = building.build(sources.Source.from_options(json.loads(config.argument)))
    return lambda: [np.asarray(leaf) for leaf in jax.tree.leaves(function(*inputs.values()))]


LOADERS: dict[str, Callable[[EngineConfig, Inputs], Call]] = {
    "Dawn": _dawn,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    "IREE": _iree,
    "Inductor": partial(_pytorch, compiled=True),
    "PyTorch": _pytorch,
    "XLA": _xla,
}


class Engine:
    def __init__(self, config: EngineConfig, inputs: Path) -> None:
        self.config, self.inputs = config, inputs

    def start(self) -> float:
        """The seconds from before its library is imported to its first result."""
        inputs, begun = dict(np.load(self.inputs)), time.perf_counter()
        self.call = LOADERS[self.config.engine](self.config, inputs)
        self.call()
        return time.perf_counter() - begun

    def answer(self, path: str) -> None:
        np.savez(path, *self.call())

    def turn(self, seconds: float) -> float:
        """A first call does not count, unless it is long: its threads are asleep, and its weights out of the caches."""
        begun = time.perf_counter()
        self.call()
        first = time.perf_counter() - begun
        return first * 1e3 if first > LONG else median_ms(self.call, seconds)

    def peak_mib(self) -> float:
        return memory_mib("VmHWM")

    def arithmetic(self) -> int:
        """PyTorch's count of the operations in the model's matmuls and convolutions."""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        from torch.utils.flop_counter import FlopCounterMode

        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.call()
        return int(counter.get_total_flops())


def serve(config: str, inputs: str) -> None:
    """Each line names a method of `Engine`, and gets its result or its error. Other output goes to standard error."""
    engine, answers = Engine(EngineConfig(**json.loads(config)), Path(inputs)), os.fdopen(os.dup(1), "w")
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
