"""Times what Dawn makes of each model's ONNX exports beside what it makes of the PyTorch model.

    python benchmarks/from_onnx.py [ZOO] [--only GLOB] [--threads N] [--rounds N]

Each turn has a fresh process, which first checks its outputs against the reference.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import HERE, cell, dawn, exported, onnx_exports, parse, parser_for, python, take_turns

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config.zoo import Model, read_models
from dawn_dist.runtime import host


def main() -> None:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("zoo", nargs="?", default=str(HERE.parent / "examples/zoo.toml"))
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="the models to time")
    parser.add_argument("--seconds", type=float, default=1.0, help="of calls in each turn")
    options = parse(parser)
    try:
        models = read_models([options.zoo], only=options.only)
    except UsageError as error:
        parser.error(str(error))
    selection = [f"--only={glob}" for glob in options.only]
    dawn("compile", options.zoo, "--target=cpu", "--require=verified", f"--store={options.store}", *selection)
    rows = [row for model in models for row in benchmark(model, options)]
    print("| Model | Export | From ONNX, ms | From PyTorch, ms | Ratio |", "|---|---|--:|--:|--:|", *rows, sep="\n")
    print(f"\n{host.describe()}.")


def benchmark(model: Model, options: argparse.Namespace) -> Iterator[str]:
    def turn(program: Path) -> float:
        return float(python(HERE / "time_engine.py", program, str(options.seconds)))

    programs = {"pytorch": exported(model.name, options)}
    for path in onnx_exports(model, programs["pytorch"], options.cache):
        dawn("compile", path, "--target=cpu", "--require=verified", f"--store={options.store}")
        programs[path.stem] = exported(path.stem, options)
    times = take_turns(model.name, {name: partial(turn, path) for name, path in programs.items()}, options.rounds)
    direct = times.pop("pytorch")
    for export, rounds in times.items():
        ratio = statistics.median(rounds) / statistics.median(direct)
        yield f"| {model.name} | {export} | {cell(rounds)} | {cell(direct)} | {ratio:.2f} |"


if __name__ == "__main__":
    main()
