"""Measures how the scheduler scales with a zoo's size and what it costs, and prints Markdown.

    python benchmarks/scaling.py [--jobs N]... [--zoo FILE]

Every run is a `dawn compile` into an empty store, on a private Ray.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dawn_dist.artifacts.records import Record
from dawn_dist.artifacts.store import Store
from dawn_dist.inspect.jobs import StoredJob
from dawn_dist.inspect.runs import report
from dawn_dist.runtime import host
from dawn_dist.stages.pipeline import PIPELINE, Scope

ZOO = Path(__file__).parents[1] / "examples/zoo.toml"
SMALL = "import torch\n\ndef build():\n    return torch.nn.GELU()\n"


@dataclass(frozen=True)
class Cold:
    seconds: float
    driver_bytes: int
    """The most that the driver's own process held."""
    records: list[Record]
    """Each stage that ran, once."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, action="append", metavar="N", help="default: 20, 200 and 2000; 0 for none")
    parser.add_argument("--zoo", default=str(ZOO), help="the zoo whose overhead is measured; '' for none")
    options = parser.parse_args()
    print(f"{host.describe()}.\n")
    if options.zoo:
        with tempfile.TemporaryDirectory() as folder:
            dawn("compile", options.zoo, "--to=import", f"--store={folder}/downloads")
            print_overhead(compile_cold(options.zoo, f"{folder}/store"))
    if sizes := [size for size in options.jobs or (20, 200, 2000) if size]:
        print_scaling(sizes)


def print_scaling(sizes: Sequence[int]) -> None:
    print("| Jobs | Run, s | Each job, s | After start-up | Driver, MiB | Second run, s | `status`, s | Its requests |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            zoo, store = small_zoo(Path(folder), size), f"{folder}/store"
            cold = compile_cold(zoo, store)
            kernels = Store.open(store).runs.find(None).snapshot.counts.compiled_kernels
            assert kernels == size, f"{size} jobs compiled {kernels} kernels"
            records = cold.records
            working = max(r.started + r.seconds for r in records) - min(r.started + r.seconds for r in records)
            again = dawn("compile", zoo, f"--store={store}")
            status = max(dawn("status", f"--store={store}") for _ in range(3))
            opened = Store.open(store)
            report(opened.runs.find(None))
            figures = (
                f"{cold.seconds:.1f} | {cold.seconds / size:.3f} | {working / size:.3f} | {cold.driver_bytes >> 20}"
            )
            print(f"| {size} | {figures} | {again:.1f} | {status:.2f} | {opened.files.requests} |", flush=True)


def print_overhead(cold: Cold) -> None:
    cores, records = host.threads(), cold.records
    weights = [cores if record.key.stage == "verify" else 1 for record in records]
    store = sum(weight * record.store_seconds for weight, record in zip(weights, records, strict=True))
    stages = sum(weight * record.seconds for weight, record in zip(weights, records, strict=True)) - store
    total = cores * cold.seconds
    first, last = min(r.started for r in records), max(r.started + r.seconds for r in records)
    ends = cores * (cold.seconds - (last - first))
    print(f"The zoo's cold run takes {cold.seconds:.1f} s.\n\n| The cores' time goes to | Share |\n|---|--:|")
    shares = {
        "the stages' own work": stages,
        "blobs: passing, hashing, reading and writing them": store,
        "between stages: sending tasks, records, and cores that wait": total - stages - store - ends,
        "starting and stopping the driver and Ray": ends,
    }
    print("\n".join(f"| {name} | {seconds / total:.1%} |" for name, seconds in shares.items()), end="\n\n")
    between = (total - stages - ends) / total
    print(f"Scheduling and the store take {between:.1%}, or {1 - stages / total:.1%} with the start and the stop.\n")


def small_zoo(folder: Path, size: int) -> str:
    """Each model has a shape of its own, so no two share a stage."""
    (folder / "small.py").write_text(SMALL)
    tables = (f'[models.m{n}]\nsource = "small.py"\ninputs = {{ input = "{100 + n}xf32" }}\n' for n in range(size))
    (folder / "zoo.toml").write_text("".join(tables))
    return str(folder / "zoo.toml")


def compile_cold(zoo: str, url: str) -> Cold:
    command = [sys.executable, "-m", "dawn_dist", "compile", zoo, f"--store={url}", "--require=verified"]
    command.append("--address=local")
    start, most = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        driver = psutil.Popen(command, stdout=log, stderr=subprocess.DEVNULL)
        while driver.poll() is None:
            with suppress(psutil.Error):
                most = max(most, driver.memory_info().rss)
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        if driver.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()}dawn compile ended with status {driver.returncode}")
    store = Store.open(url)
    run = store.runs.find(None)
    records = [record for job in run.snapshot.jobs for record in records_of(StoredJob(store, run, job))]
    return Cold(seconds, most, list({(record.started, record.key.stage): record for record in records}.values()))


def records_of(stored: StoredJob) -> list[Record]:
    kernels = [kernel.id for kernel in stored.plan.kernels]
    return [stored.record(s.name, k) for s in PIPELINE for k in (kernels if s.scope is Scope.KERNEL else [None])]


def dawn(*arguments: str) -> float:
    """Its time from start to exit."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dawn_dist", *arguments], capture_output=True, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
