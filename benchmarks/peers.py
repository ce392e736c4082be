"""Races Dawn against ONNX Runtime, IREE, Inductor and eager PyTorch on a zoo, and prints Markdown tables.

    python benchmarks/peers.py [ZOO] [--only GLOB] [--engine NAME] [--threads N] [--compile-time] [--chart FILE]

Each engine has a process of its own, and its outputs are checked before and after it is timed. Its settings race each
other, and the fastest then takes turns with the other engines, since a shared machine drifts.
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
import entrants
import numpy as np
import peak
import racing
import standings
from engines import EngineConfig
from entrants import Field
from standings import Result, Standing

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.runtime import host
from dawn_dist.targets import registry
from dawn_dist.targets.cpu import chips

SETTLE = 0.25
"""Seconds, after which the threads of the engine before have stopped spinning."""


class Runner:
    """An entrant's process. Once that fails, the field has the cause, and each of its turns takes for ever."""

    def __init__(self, entrant: EngineConfig, field: Field) -> None:
        self.entrant, self._field, self.has_failed = entrant, field, False
        command = [sys.executable, engines.__file__, json.dumps(asdict(entrant)), str(field.inputs)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_seconds: float = self.ask("start")
        self.check()

    def check(self) -> None:
        with tempfile.NamedTemporaryFile(suffix=".npz") as answers:
            self.ask("answer", answers.name)
            if not self.has_failed and (mismatch := self._field.mismatch(list(np.load(answers.name).values()))):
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
        self._field.failures[self.entrant.engine, self.entrant.setting] = cause
        self.has_failed = True
        self.close()


def race(field: Field, options: argparse.Namespace) -> Standing:
    with ExitStack() as stack:
        runners: dict[str, Runner] = {}
        for engine in dict.fromkeys(entrant.engine for entrant in field.entrants):
            if best := fastest(field, engine, options, stack):
                runners[engine] = best
        turns = {engine: partial(runner.turn, options.seconds) for engine, runner in runners.items()}
        times = racing.take_turns(field.model.name, turns, options.rounds)
        results = {}
        for engine, runner in runners.items():
            peak_mib = runner.ask("peak_mib")
            runner.check()
            if not runner.has_failed:
                results[engine] = Result(runner.entrant.setting, times[engine], runner.first_seconds, peak_mib)
        if "Dawn" not in results:
            sys.exit(f"{field.model.name}: {field.failures['Dawn', '']}")
        operations = runners["PyTorch"].ask("arithmetic") if "PyTorch" in runners else None
    return Standing(field.model.name, results, field.compile_seconds, field.failures, operations)


def fastest(field: Field, engine: str, options: argparse.Namespace, stack: ExitStack) -> Runner | None:
    runners = []
    for entrant in (entrant for entrant in field.entrants if entrant.engine == engine):
        if entrant.setting == "freezing" and options.compile_time:
            entrant = replace(entrant, cache=stack.enter_context(tempfile.TemporaryDirectory()))
            cold = Runner(entrant, field)
            cold.close()
            if not cold.has_failed:
                field.compile_seconds[engine] = cold.first_seconds
        runners.append(Runner(entrant, field))
        stack.callback(runners[-1].close)
    if len(runners) > 1:
        trials = [[runner.turn(options.seconds / 2) for runner in runners] for _ in range(3)]
        best = dict(zip(runners, map(min, zip(*trials, strict=True)), strict=True))
        runners.sort(key=lambda runner: (runner.has_failed, best[runner]))
        found = ", ".join(f"{runner.entrant.setting} {best[runner]:.2f} ms" for runner in runners)
        print(f"{field.model.name}, {engine}: {found}", file=sys.stderr)
    for slower in runners[1:]:
        slower.close()
    return None if runners[0].has_failed else runners[0]


def main() -> None:
    parser = racing.parser_for(__doc__, rounds=5)
    parser.add_argument("zoo", nargs="?", default=str(racing.HERE.parent / "examples/zoo.toml"))
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="the models to time")
    parser.add_argument("--engine", action="append", dest="engines", choices=list(engines.LOADERS)[1:])
    parser.add_argument("--without", action="append", default=[], metavar="SETTING", help="such as max-autotune")
    parser.add_argument("--tune", action="store_true", help="compile Dawn's programs with --tune")
    parser.add_argument("--target", default="cpu", help="with a GPU's, the peers are Inductor and PyTorch on it")
    parser.add_argument("--compile-time", action="store_true", help="also compile everything afresh, and time that")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the results, as SVG or PNG")
    parser.add_argument("--seconds", type=float, default=1.0, help="of calls for each engine in each round")
    options = racing.parse(parser)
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
    racing.dawn("compile", options.zoo, "--require=verified", *choices, *["--tune"] * options.tune)
    # Not every engine can be told how many threads to use, but all inherit their cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    found, peaks = [], []
    for model in models:
        found.append(race(entrants.prepare(model, options), options))
        # A single measurement may fall in a slow spell, and make a share seem over 100%.
        if target.kind == "cpu":
            peaks.append(peak.gflops(chips.best(host.architecture(), target.features), threads))
    print(standings.tables(found, host.describe_for(target), max(peaks, default=None)))
    if options.chart:
        standings.draw(found, options.chart)
    if alone := [standing.model for standing in found if standing.ratio is None]:
        sys.exit(f"no peer ran {', '.join(alone)}")


if __name__ == "__main__":
    main()
