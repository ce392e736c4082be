"""What the benchmarks that compile a zoo share: options, exported programs, ONNX exports, and taking turns."""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config.zoo import Model
from dawn_dist.plan import codec
from dawn_dist.runtime import archive, host

HERE = Path(__file__).parent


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


def exported(name: str, options: argparse.Namespace, target: str = "cpu") -> Path:
    program = options.cache / f"{short_digest(name.encode())}.dawn"
    dawn("export", name, f"--target={target}", f"--store={options.store}", "-o", program)
    return program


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


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def dawn(*arguments: str | Path) -> None:
    print(python("-m", "dawn_dist", *arguments), end="", file=sys.stderr)


def python(*arguments: str | Path) -> str:
    done = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}python {' '.join(map(str, arguments))} ended with status {done.returncode}")
    return done.stdout
