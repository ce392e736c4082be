"""A part of dynamic.py: calls a program of text or of images at random sizes, and prints what that cost, as JSON.

python benchmarks/random_sizes.py PROGRAM.dawn CALLS
"""

import json
import mmap
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from dawn_dist.runtime import archive
from dawn_dist.runtime.program import REMEMBERED_SHAPES, Program
from dawn_dist.runtime.tensors import Array

LARGEST_BATCH, LONGEST, WIDEST = 3, 128, 160


def random_inputs(program: Program, chance: random.Random) -> list[Array]:
    """Lengths are spread evenly over their logarithm, as those of real texts roughly are."""
    batch = chance.randint(1, LARGEST_BATCH)
    if len(program.signature.inputs) == 1:
        return [np.ones((batch, 3, chance.randint(1, WIDEST), chance.randint(1, WIDEST)), np.float32)]
    return [np.ones((batch, round(LONGEST ** chance.random())), np.int64)] * len(program.signature.inputs)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def milliseconds(program: Program, inputs: list[Array]) -> float:
    start = time.perf_counter()
    program(*inputs)
    return (time.perf_counter() - start) * 1e3


def main(path: str, calls: str) -> None:
    program, chance = archive.load(path), random.Random(0)
    seen, sizes, extra = set(), [], []
    for _ in range(int(calls)):
        inputs = random_inputs(program, chance)
        first = milliseconds(program, inputs)
        if inputs[0].shape not in seen and len(extra) < REMEMBERED_SHAPES:
            extra.append(first - milliseconds(program, inputs))
        seen.add(inputs[0].shape)
        sizes.append(resident())
    quarters = [int(part.max()) for part in np.array_split(sizes, 4)]
    print(json.dumps({"sizes": len(seen), "resident": quarters, "first_ms": statistics.median(extra)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
