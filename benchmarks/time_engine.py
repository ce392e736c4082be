"""Checks an exported program against its reference, then prints its median latency in milliseconds.

python benchmarks/time_engine.py PROGRAM.dawn SECONDS
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

from dawn_dist.runtime import comparison

MINIMUM_CALLS = 3


def median_ms(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < MINIMUM_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main(program: str, seconds: str) -> None:
    # Not at the top: the peers' processes use this module, and must not pay for Dawn's runtime.
    from dawn_dist.runtime import archive
    from dawn_dist.runtime.reference import read_tensors

    with archive.opened(program) as file:
        signature, example = file.linked().plan.signature, file.reference().examples[0]
        arrays, expected = read_tensors(example.inputs, file.read), read_tensors(example.outputs, file.read)
    call = partial(archive.load(program), *arrays)

    result = call()
    outputs = result if isinstance(result, tuple) else [result]
    for spec, got, wanted in zip(signature.outputs, outputs, expected, strict=True):
        if mismatch := comparison.compare(got, wanted).mismatch:
            sys.exit(f"{program}: output {spec.name!r} is wrong: {mismatch}")
    median_ms(call, float(seconds) / 4)  # Memory settles during the first calls.
    print(median_ms(call, float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
