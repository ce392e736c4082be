"""Times Dawn beside ONNX Runtime on a zoo, and prints a Markdown table.

    python benchmarks/latency.py [ZOO] [--only GLOB] [--threads N] [--rounds N] [--from-onnx]

With --from-onnx, it times what Dawn makes of each ONNX export beside what it makes of the PyTorch model.

Every measurement has a fresh process to itself, so no engine's spinning threads disturb another's. The engines take
turns, since a shared machine drifts. Each process first checks its outputs against PyTorch's.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from dawn_dist.errors import UsageError
from dawn_dist.frontends.zoo import Model, read_models
from dawn_dist.plan import codec
from dawn_dist.runtime import archive, host

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Row:
    model: str
    dawn: list[float]
    """Each round's median, in milliseconds."""
    peer: list[float]
    export: str
    """The ONNX export that ONNX Runtime ran fastest."""

    @property
    def ratio(self) -> float:
        return statistics.median(self.dawn) / statistics.median(self.peer)


def parser_for(description: str, rounds: int) -> argparse.ArgumentParser:
    """With the options of every benchmark that compiles a zoo and times it in rounds."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", default=os.environ.get("DAWN_STORE", ".dawn"))
    parser.add_argument("--cache", type=Path, default=Path("build/benchmarks"), help="where exported models are kept")
    parser.add_argument("--threads", type=int, help="for every engine (default: the CPUs that this process may use)")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        os.environ["DAWN_THREADS"] = str(host.threads(options.threads))
    except UsageError as error:
        parser.error(str(error))
    options.cache.mkdir(parents=True, exist_ok=True)
    return options


def main() -> None:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("zoo", nargs="?", default=str(HERE.parent / "examples/zoo.toml"))
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="the models to time")
    parser.add_argument("--seconds", type=float, default=2.0, help="of calls for each engine in each round")
    parser.add_argument("--from-onnx", action="store_true", help="compare Dawn's two front ends instead")
    options = parse(parser)
    try:
        models = read_models([options.zoo], only=options.only)
    except UsageError as error:
        parser.error(str(error))

    selection = [f"--only={glob}" for glob in options.only]
    dawn("compile", options.zoo, "--target=cpu", "--require=verified", f"--store={options.store}", *selection)
    if options.from_onnx:
        print(report_front_ends([row for model in models for row in race_front_ends(model, options)]))
    else:
        print(report([race(model, options) for model in models], options.rounds))


def race(model: Model, options: argparse.Namespace) -> Row:
    program = exported(model.name, options)
    # All exports run in every round, so ONNX Runtime's choice of the fastest does not rest on one noisy trial.
    peers = {path.stem: (program, path) for path in onnx_exports(model, program, options.cache)}
    times = in_turns(model, {"dawn": (program,), **peers}, options)
    ours = times.pop("dawn")
    fastest = min(times, key=lambda name: statistics.median(times[name]))
    return Row(model.name, ours, times[fastest], fastest)


def race_front_ends(model: Model, options: argparse.Namespace) -> list[Row]:
    engines = {"pytorch": (exported(model.name, options),)}
    for path in onnx_exports(model, engines["pytorch"][0], options.cache):
        dawn("compile", path, "--target=cpu", "--require=verified", f"--store={options.store}")
        engines[path.stem] = (exported(path.stem, options),)
    times = in_turns(model, engines, options)
    direct = times.pop("pytorch")
    return [Row(model.name, rounds, direct, export) for export, rounds in times.items()]


def exported(name: str, options: argparse.Namespace) -> Path:
    program = options.cache / f"{short_digest(name.encode())}.dawn"
    dawn("export", name, f"--target={getattr(options, 'target', 'cpu')}", f"--store={options.store}", "-o", program)
    return program


def in_turns(
    model: Model, engines: Mapping[str, Sequence[Path]], options: argparse.Namespace
) -> dict[str, list[float]]:
    """An engine is a program, and for ONNX Runtime a model as well."""

    def turn(program: Path, *onnx: Path) -> float:
        return float(python(HERE / "time_engine.py", program, str(options.seconds), *onnx).split()[-1])

    return take_turns(model.name, {name: partial(turn, *paths) for name, paths in engines.items()}, options.rounds)


def take_turns(title: str, turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each turn gives milliseconds. Their order is reversed each round."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in reversed(times) if number % 2 else times:
            times[name].append(turns[name]())
        latest = ", ".join(f"{name} {each[-1]:.2f} ms" for name, each in times.items())
        print(f"{title}, round {number + 1}: {latest}", file=sys.stderr)
    return times


def export_folder(model: Model, program: Path, cache: Path) -> Path:
    """Another one whenever the model's source, weights, answers or the exporter differ."""
    with archive.opened(program) as file:
        contents = file.linked().weights, file.reference()
    tools = [version(name) for name in ("torch", "transformers", "onnxscript")], (HERE / "export_onnx.py").read_text()
    return cache / short_digest(codec.encode((model.source.to_options(), contents, tools)))


def onnx_exports(model: Model, program: Path, cache: Path) -> list[Path]:
    source, folder = codec.encode(model.source.to_options()), export_folder(model, program, cache)
    if not folder.exists():
        print(f"{model.name}: exporting to ONNX", file=sys.stderr)
        draft = folder.with_suffix(".part")
        python(HERE / "export_onnx.py", source.decode(), draft)
        draft.rename(folder)
    return sorted(folder.glob("*.onnx"))


def cell(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def report_front_ends(rows: list[Row]) -> str:
    header = "| Model | Export | From ONNX, ms | From PyTorch, ms | Ratio |\n|---|---|--:|--:|--:|\n"
    lines = (f"| {r.model} | {r.export} | {cell(r.dawn)} | {cell(r.peer)} | {r.ratio:.2f} |\n" for r in rows)
    return f"{header}{''.join(lines)}\n{host.describe()}."


def report(rows: list[Row], rounds: int) -> str:
    return "\n".join(
        [
            "| Model | Dawn, ms | ONNX Runtime, ms | Its export | Ratio |",
            "|---|--:|--:|---|--:|",
            *(f"| {r.model} | {cell(r.dawn)} | {cell(r.peer)} | {r.export} | {r.ratio:.2f} |" for r in rows),
            f"| Geometric mean | | | | {statistics.geometric_mean(row.ratio for row in rows):.2f} |",
            "",
            f"Each figure is the median of {rounds} rounds' medians, with the fastest and slowest round. "
            f"The ratio is Dawn's time over that of ONNX Runtime {version('onnxruntime')} "
            f"with all its graph optimisations on. {host.describe()}.",
        ]
    )


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def dawn(*arguments: str | Path) -> None:
    print(python("-m", "dawn_dist", *arguments), end="", file=sys.stderr)


def python(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}python {' '.join(map(str, arguments))} ended with status {done.returncode}")
    return done.stdout


if __name__ == "__main__":
    main()
