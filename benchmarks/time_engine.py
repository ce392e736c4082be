"""One engine's turn in latency.py: checks its outputs, then prints its median latency in milliseconds.

    python benchmarks/time_engine.py PROGRAM.dawn SECONDS [MODEL.onnx]

The exported program gives the inputs and PyTorch's answers. With an ONNX file the engine is ONNX Runtime.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from dawn_dist.runtime import comparison, host
from dawn_dist.runtime.tensors import Array

MINIMUM_CALLS = 5


def onnx_runtime(path: str, inputs: dict[str, Array]) -> Callable[[], Sequence[Array]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads, options.inter_op_num_threads = host.threads(), 1
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {spec.name: inputs[spec.name] for spec in session.get_inputs()})


def median_ms(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < MINIMUM_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main(program: str, seconds: str, onnx: str | None = None) -> None:
    # Not at the top: the peers' processes use this module, and must not pay for Dawn's runtime.
    from dawn_dist.runtime import archive
    from dawn_dist.runtime.reference import read_tensors

    with archive.opened(program) as file:
        signature, example = file.linked().plan.signature, file.reference().examples[0]
        arrays, expected = read_tensors(example.inputs, file.read), read_tensors(example.outputs, file.read)
    inputs = {spec.name: array for spec, array in zip(signature.inputs, arrays, strict=True)}
    call = onnx_runtime(onnx, inputs) if onnx else partial(archive.load(program), *arrays)

    result = call()
    outputs = result if isinstance(result, list | tuple) else [result]
    for spec, got, wanted in zip(signature.outputs, outputs, expected, strict=True):
        if mismatch := comparison.compare(got, wanted).mismatch:
            sys.exit(f"{onnx or program}: output {spec.name!r} is wrong: {mismatch}")
    median_ms(call, float(seconds) / 4)  # Both engines settle their memory during their first calls.
    print(median_ms(call, float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
