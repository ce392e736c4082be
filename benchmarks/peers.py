"""Times Dawn beside ONNX Runtime, OpenVINO, IREE, Inductor and eager PyTorch on a zoo, and prints Markdown tables.

    python benchmarks/peers.py [ZOO] [--only GLOB] [--engine NAME] [--threads N] [--compile-time] [--chart FILE]

Each engine has a process of its own, and its outputs are checked before and after it is timed. Its settings are timed
first, and the fastest then takes turns with the other engines, since a shared machine drifts.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import engines
import harness
import numpy as np
import peak
import preparing
import reports
from engines import EngineConfig
from preparing import ModelSetup
from reports import ModelResults, Result

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.runtime import host
from dawn_dist.targets import registry
from dawn_dist.targets.cpu import chips

SETTLE = 0.25
"""Seconds, after which the threads of the engine before have stopped spinning."""


class Runner:
    """An engine's process. Once that fails, the setup has the cause, and each of its turns takes for ever."""

    def __init__(self, config: EngineConfig, setup: ModelSetup) -> None:
        self.config, self._setup, self.has_failed = config, setup, False
        command = [sys.executable, engines.__file__, json.dumps(asdict(config)), str(setup.inputs)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_seconds: float = self.ask("start")
        self.check()

    def check(self) -> None:
        with tempfile.NamedTemporaryFile(suffix=".npz") as answers:
            self.ask("answer", answers.name)
            if not self.has_failed and (mismatch := self._setup.mismatch(list(np.load(answers.name).values()))):
                self._fail(mismatch)

    def ask(self, *request: object) -> Any:
        if self.has_failed:
            return None
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        answer, error = json.loads(self._process.stdout.readline() or '[null, "its process ended"]')
        if error:
            self._fail(error)
        return answer

    def turn(self, seconds: float) -> float:
        time.sleep(SETTLE)
        return self.ask("turn", seconds) or math.inf

    def close(self) -> None:
        if self._process.returncode is None:
            with suppress(BrokenPipeError):
                self._process.communicate()

    def _fail(self, cause: str) -> None:
        self._setup.failures[self.config.engine, self.config.setting] = cause
        self.has_failed = True
        self.close()


def benchmark(setup: ModelSetup, options: argparse.Namespace) -> ModelResults:
    with ExitStack() as stack:
        runners: dict[str, Runner] = {}
        for engine in dict.fromkeys(config.engine for config in setup.configs):
            if best := fastest(setup, engine, options, stack):
                runners[engine] = best
        turns = {engine: partial(runner.turn, options.seconds) for engine, runner in runners.items()}
        times = harness.take_turns(setup.model.name, turns, options.rounds)
        results = {}
        for engine, runner in runners.items():
            peak_mib = runner.ask("peak_mib")
            runner.check()
            if not runner.has_failed:
                results[engine] = Result(runner.config.setting, times[engine], runner.first_seconds, peak_mib)
        if "Dawn" not in results:
            sys.exit(f"{setup.model.name}: {setup.failures['Dawn', '']}")
        operations = runners["PyTorch"].ask("arithmetic") if "PyTorch" in runners else None
    return ModelResults(setup.model.name, results, setup.compile_seconds, setup.failures, operations)


def fastest(setup: ModelSetup, engine: str, options: argparse.Namespace, stack: ExitStack) -> Runner | None:
    runners = []
    for config in (config for config in setup.configs if config.engine == engine):
        if config.setting == "freezing" and options.compile_time:
            config = replace(config, cache=stack.enter_context(tempfile.TemporaryDirectory()))
            cold = Runner(config, setup)
            cold.close()
            if not cold.has_failed:
                setup.compile_seconds[engine] = cold.first_seconds
        runners.append(Runner(config, setup))
        stack.callback(runners[-1].close)
    if len(runners) > 1:
        trials = [[runner.turn(options.seconds / 2) for runner in runners] for _ in range(3)]
        best = dict(zip(runners, map(min, zip(*trials, strict=True)), strict=True))
        runners.sort(key=lambda runner: (runner.has_failed, best[runner]))
        found = ", ".join(f"{runner.config.setting} {best[runner]:.2f} ms" for runner in runners)
        print(f"{setup.model.name}, {engine}: {found}", file=sys.stderr)
    for slower in runners[1:]:
        slower.close()
    return None if runners[0].has_failed else runners[0]


def main() -> None:
    parser = harness.parser_for(__doc__, rounds=5)
    parser.add_argument("zoo", nargs="?", default=str(harness.HERE.parent / "examples/zoo.toml"))
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="the models to time")
    parser.add_argument("--engine", action="append", dest="engines", choices=list(engines.LOADERS)[1:])
    parser.add_argument("--without", action="append", default=[], metavar="SETTING", help="such as max-autotune")
    parser.add_argument("--tune", action="store_true", help="compile Dawn's programs with --tune")
    parser.add_argument("--target", default="cpu", help="with a GPU's, the peers are Inductor and PyTorch on it")
    parser.add_argument("--compile-time", action="store_true", help="also compile everything afresh, and time that")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the results, as SVG or PNG")
    parser.add_argument("--seconds", type=float, default=1.0, help="of calls for each engine in each round")
    options = harness.parse(parser)
    options.engines = options.engines or list(engines.LOADERS)
    try:
        models, threads = read_models([options.zoo], only=options.only), host.threads()
        options.target = registry.check(options.target)
    except UsageError as error:
        parser.error(str(error))
    target = registry.resolve(options.target, host.architecture(), host.features())
    if reason := host.why_not(target):
        parser.error(f"a program for {options.target} cannot run here: {reason}")

    choices = [f"--target={options.target}", f"--store={options.store}", *(f"--only={glob}" for glob in options.only)]
    harness.dawn("compile", options.zoo, "--require=verified", *choices, *["--tune"] * options.tune)
    # Not every engine can be told how many threads to use, but all inherit their cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    found, peaks = [], []
    for model in models:
        found.append(benchmark(preparing.prepare(model, options), options))
        # A single measurement may fall in a slow spell, and make a share seem over 100%.
        if target.kind == "cpu":
            peaks.append(peak.gflops(chips.best(host.architecture(), target.features), threads))
    print(reports.tables(found, host.describe_for(target), max(peaks, default=None)))
    if options.chart:
        reports.draw(found, options.chart)
    if alone := [row.model for row in found if row.ratio is None]:
        sys.exit(f"no peer ran {', '.join(alone)}")


if __name__ == "__main__":
    main()
