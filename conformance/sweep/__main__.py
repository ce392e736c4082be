"""Runs PyTorch's OpInfo in every type, and counts the cases by type. A wrong answer or a crash fails the run."""

import argparse
import faulthandler
import logging
import multiprocessing
import random
import re
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from conformance.sweep import cases, checking
from conformance.sweep.cases import Choice
from conformance.sweep.checking import Outcome, Verdict
from dawn_dist.frontends.pytorch.rewrites import decompositions

_SECONDS = 600
"""For one group of ops."""
_TOGETHER = 24
"""About so many cases share a compilation."""
_REFUSED = frozenset(tomllib.loads((Path(__file__).parents[1] / "known" / "opinfo.toml").read_text())["cpu"])


def _in_time(ops: Sequence[str], choice: Choice) -> list[Verdict]:
    faulthandler.dump_traceback_later(_SECONDS, exit=True)
    try:
        return checking.verdicts(ops, choice, apart=_REFUSED.issuperset(ops))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _groups(ops: Sequence[str], choice: Choice) -> list[list[str]]:
    """An op that is refused in float32 goes alone, so that it does not make others compile again."""
    others, size = [op for op in ops if op not in _REFUSED], max(_TOGETHER // (choice.most or _TOGETHER), 1)
    return [others[start : start + size] for start in range(0, len(others), size)] + [
        [op] for op in ops if op in _REFUSED
    ]


def _isolated(ops: Sequence[str], choice: Choice) -> Iterator[Verdict]:
    """In a child process. If that dies, another takes its ops one by one."""
    pending = _groups(ops, choice)
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                while pending:
                    group = pending.pop(0)
                    yield from child.submit(_in_time, group, choice).result()
            except BrokenProcessPool:
                if len(group) > 1:
                    pending[:0] = [[op] for op in group]
                else:
                    yield Verdict(group[0], "any", "any", Outcome.CRASHED, "the process died")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.sweep", description=__doc__)
    parser.add_argument("--only", default=".*", metavar="REGEX", help="only the ops whose whole name matches")
    parser.add_argument("--types", nargs="+", choices=cases.TYPES, default=list(cases.TYPES))
    parser.add_argument("--ways", nargs="+", choices=cases.WAYS, default=cases.WAYS)
    parser.add_argument("--sample", type=int, metavar="N", help="only so many ops, chosen at random")
    parser.add_argument("--cases", type=int, metavar="N", help="only so many cases of each op, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="chooses the ops, and each op's samples and values")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    asked = parser.parse_args()
    # A forked child cannot use its parent's threads.
    torch.set_num_threads(1)
    decompositions.prepare()
    # Tracing logs each error input.
    logging.disable(logging.ERROR)
    every = [name for name in sorted(cases.ops()) if re.fullmatch(asked.only, name)]
    ops = random.Random(asked.seed).sample(every, len(every))[: asked.sample]
    counts: Counter[tuple[str, Outcome]] = Counter()
    for verdict in _isolated(ops, Choice(asked.types, asked.ways, asked.seed, asked.cases)):
        counts[verdict.dtype, verdict.outcome] += 1
        if asked.verbose or verdict.outcome in (Outcome.WRONG, Outcome.CRASHED):
            print(verdict.outcome, verdict.op, verdict.dtype, verdict.way, verdict.detail, flush=True)
    print(f"{len(ops)} of {len(cases.ops())} ops")
    for dtype in asked.types:
        print(f"{dtype}:", ", ".join(f"{counts[dtype, outcome]} {outcome}" for outcome in Outcome))
    return int(not counts or any(outcome in (Outcome.WRONG, Outcome.CRASHED) for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
