"""Measures what dynamic sizes cost on the CPU, and prints two Markdown tables.

    python benchmarks/dynamic.py [--only GLOB] [--threads N] [--rounds N] [--calls N]

Each model of examples/zoo-dynamic.toml is timed beside its static twin of examples/zoo.toml, and at one token more.
The three take short turns in one process, since they differ by less than a shared machine drifts between processes.
Then a fresh process calls the dynamic program at random sizes.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from harness import HERE, cell, dawn, exported, parse, parser_for, python, take_turns
from time_engine import median_ms

from dawn_dist.errors import UsageError
from dawn_dist.frontends import resizing
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.runtime.reference import read_tensors

ZOOS = [str(HERE.parent / "examples" / name) for name in ("zoo.toml", "zoo-dynamic.toml")]
SUFFIX = "-dynamic"


def main() -> None:
    parser = parser_for(__doc__, rounds=7)
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="the models to time")
    parser.add_argument("--calls", type=int, default=1000, help="at random sizes")
    options = parse(parser)
    if options.calls < 4:
        parser.error("--calls must be at least 4")
    try:
        models = read_models(ZOOS[1:], only=[glob.removesuffix(SUFFIX) + SUFFIX for glob in options.only])
    except UsageError as error:
        parser.error(str(error))
    names = [model.name.removesuffix(SUFFIX) for model in models]
    selection = [f"--only={name}{suffix}" for name in names for suffix in ("", SUFFIX)]
    dawn("compile", *ZOOS, "--target=cpu", "--require=verified", f"--store={options.store}", *selection)

    speeds, memories = [], []
    for name in names:
        dynamic = exported(name + SUFFIX, options)
        speeds.append(speed(name, exported(name, options), dynamic, options))
        memories.append(memory(name, dynamic, options.calls))
    print(
        "| Model | Static, ms | Dynamic, ms | Ratio | At 129 tokens, ms | Over 128 |",
        "|---|--:|--:|--:|--:|--:|",
        *speeds,
        f"\nEach time is the median of {options.rounds} rounds' medians, with the fastest and slowest round. "
        "Each ratio is the median of the rounds' ratios.\n",
        "| Model | Sizes | Most resident MB in each quarter of the calls | A new size adds, ms |",
        "|---|--:|---|--:|",
        *memories,
        f"\n{options.calls:,} calls at random sizes. {host.describe()}.",
        sep="\n",
    )


def speed(name: str, static: Path, dynamic: Path, options: argparse.Namespace) -> str:
    with archive.opened(static) as file:
        reference = file.reference()
        inputs = read_tensors(reference.examples[0].inputs, file.read)
        fixed, flexible = archive.load(static), archive.load(dynamic)
        if mismatch := comparison.check(flexible, reference, file.read, comparison.TOLERANCE).mismatch:
            sys.exit(f"{name}{SUFFIX} is wrong: {mismatch}")
    calls = {"static": partial(fixed, *inputs), "dynamic": partial(flexible, *inputs)}
    if is_text := inputs[0].ndim == 2:
        calls["longer"] = partial(flexible, *(resizing.resize(each, (1, each.shape[1] + 1)) for each in inputs))
    times = take_turns(name, {key: partial(median_ms, call, 0.2) for key, call in calls.items()}, options.rounds)

    def beside(one: str, other: str) -> str:
        ratios = (a / b for a, b in zip(times[one], times[other], strict=True))
        return f"{cell(times[one])} | {statistics.median(ratios):.2f}"

    longer = beside("longer", "dynamic") if is_text else "|"
    return f"| {name} | {cell(times['static'])} | {beside('dynamic', 'static')} | {longer} |"


def memory(name: str, dynamic: Path, calls: int) -> str:
    found = json.loads(python(HERE / "random_sizes.py", dynamic, str(calls)))
    quarters = ", ".join(f"{nbytes / 1e6:,.0f}" for nbytes in found["resident"])
    return f"| {name} | {found['sizes']} | {quarters} | {found['first_ms']:.2f} |"


if __name__ == "__main__":
    main()
