"""Times attention beside PyTorch's fused kernel, then measures its memory, and prints two Markdown tables.

    python benchmarks/attention.py [--tokens N] [--longest N] [--rounds N]

Each engine has a process of its own, and they take turns. Each first checks its output against PyTorch's.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import torch
from engines import memory_mib
from time_engine import median_ms
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as attend

import dawn_dist
from dawn_dist.runtime import comparison, host

HEADS, DEPTH, SIDE, ONE_IN = 8, 64, 128, 8
PEER, DENSE = "PyTorch, dense", "dense"
SETTLE = 0.3
"""Seconds, after which the threads of the engine before have stopped spinning."""


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


def operands(tokens: int) -> tuple[Tensor, ...]:
    torch.manual_seed(0)
    return tuple(torch.randn(1, HEADS, tokens, DEPTH) for _ in range(3))


def alibi(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score - torch.exp2(-1.0 - head) * (query - key).abs()


def cases(tokens: int) -> dict[str, tuple[Callable[..., Tensor], tuple[Tensor, ...]]]:
    """Each has a function, and its inputs after the query, key and value."""
    torch.manual_seed(1)
    count = tokens // SIDE
    kept = torch.rand(count, count).argsort() < count // ONE_IN
    plain = kept.repeat_interleave(SIDE, 0).repeat_interleave(SIDE, 1)
    listed = create_block_mask(lambda b, h, q, k: kept[q // SIDE, k // SIDE], None, None, tokens, tokens, "cpu")
    return {
        PEER: (attend, ()),
        DENSE: (attend, ()),
        "causal flag": (partial(attend, is_causal=True), ()),
        "an eighth of the blocks, `BlockMask`": (partial(flex_attention, block_mask=listed), ()),
        "an eighth of the blocks, bool input": (attend, (plain,)),
        "an eighth of the blocks, float input": (attend, (torch.where(plain, 0.0, -torch.inf),)),
        "ALiBi, dense": (partial(flex_attention, score_mod=alibi), ()),
        "soft cap, dense": (partial(flex_attention, score_mod=lambda s, *_: 30 * torch.tanh(s / 30)), ()),
    }


@cache
def engine(name: str, tokens: int) -> Callable[[], object]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(host.threads())
    function, more = cases(tokens)[name]
    inputs = (*operands(tokens), *more)
    if name == PEER:
        return partial(sdpa_kernel(SDPBackend.FLASH_ATTENTION)(function), *inputs)
    call = partial(dawn_dist.compile(Function(function), inputs, verify=False), *(x.numpy() for x in inputs))
    if mismatch := comparison.compare(call(), function(*inputs).numpy()).mismatch:
        raise SystemExit(f"{name} is wrong: {mismatch}")
    return call


def turn(name: str, tokens: int, seconds: float) -> float:
    return median_ms(engine(name, tokens), seconds)


def peaks(lengths: list[int]) -> list[float]:
    """MiB that one program's call takes at each length beyond the process at rest, with its inputs and output."""
    warnings.simplefilter("ignore")
    dims = (({2: torch.export.Dim("tokens")},) * 3,)
    module = Function(partial(flex_attention, score_mod=alibi))
    program, found = dawn_dist.compile(module, operands(100), dynamic_shapes=dims), []
    rest = memory_mib("VmRSS")
    for length in lengths:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        program(*(tensor.numpy() for tensor in operands(length)))
        found.append(memory_mib("VmHWM") - rest)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--longest", type=int, default=32768, help="for memory; lengths double from --tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of calls for each engine in each round")
    options = parser.parse_args()
    if options.tokens < 1 or options.tokens % (SIDE * ONE_IN) or options.rounds < 1:
        parser.error(f"--tokens must be a multiple of {SIDE * ONE_IN}, and --rounds at least 1")
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))

    times: dict[str, list[float]] = {name: [] for name in cases(SIDE * ONE_IN)}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(process()) for name in times}
        for number in range(options.rounds):
            for name in reversed(times) if number % 2 else times:
                time.sleep(SETTLE)
                times[name].append(engines[name].submit(turn, name, options.tokens, options.seconds).result())
    print("| Attention | ms | Times as fast as PyTorch's dense | as Dawn's dense |\n|---|--:|--:|--:|")
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    for name, rounds in times.items():
        ratios = " | ".join(f"{medians[other] / medians[name]:.2f}" for other in (PEER, DENSE))
        print(f"| {name} | {medians[name]:.1f} ({min(rounds):.1f} to {max(rounds):.1f}) | {ratios} |")

    lengths = [options.tokens << n for n in range((options.longest // options.tokens).bit_length())]
    print("\n| Tokens | Peak, MiB | KiB a token |\n|--:|--:|--:|")
    with process() as alone:
        for length, peak in zip(lengths, alone.submit(peaks, lengths).result(), strict=True):
            print(f"| {length:,} | {peak:.0f} | {peak * 1024 / length:.1f} |")
    print(f"\n{host.describe()}.")


if __name__ == "__main__":
    main()
