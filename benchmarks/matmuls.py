"""Times large matmuls for each instruction set that this CPU has, as a share of its measured peak.

python benchmarks/matmuls.py [--rounds N]
"""

import argparse
import statistics
from functools import partial

import peak
import torch
from time_engine import median_ms

import dawn_dist
from dawn_dist.runtime import host
from dawn_dist.targets.cpu.chips import CHIPS

SIZES = [(1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096), (1024, 3072, 768), (1024, 768, 3072)]
"""Rows, columns and depth. The right operand is a weight."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = max(1, parser.parse_args().rounds)
    torch.manual_seed(0)
    print("| Target | Rows × columns × depth | Peak, GFLOP/s | Best round | Median round |\n|---|---|--:|--:|--:|")
    for name, chip in CHIPS.items():
        if host.why_not(chip.target) or not chip.fused_multiply_add:
            continue
        for rows, columns, depth in SIZES:
            left = torch.randn(rows, depth)
            with dawn_dist.compile(torch.nn.Linear(depth, columns), (left,), target=f"cpu:{name}") as program:
                call, operations = partial(program, left.numpy()), 2e-6 * rows * columns * depth
                turns = [(operations / median_ms(call, 0.3), peak.gflops(chip, host.threads())) for _ in range(rounds)]
            reached, most = [ours for ours, _ in turns], max(theirs for _, theirs in turns)
            shares = " | ".join(f"{each(reached) / most:.0%}" for each in (max, statistics.median))
            print(f"| `cpu:{name}` | {rows} × {columns} × {depth} | {most:.0f} | {shares} |")
    print(f"\n{host.describe()}.")


if __name__ == "__main__":
    main()
