"""Runs suites through Dawn's scheduler, and holds each to its list of known failures, both ways."""

import argparse
import importlib
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tomli_w

from dawn_dist.inspect import runs, summaries, triage
from dawn_dist.inspect.runs import Report
from dawn_dist.scheduler import driver, run_options

SUITES = ("onnx_nodes", "opinfo", "harnesses", "architectures")
KNOWN = Path(__file__).with_name("known")
_REFUSALS = (triage.Kind.UNSUPPORTED, triage.Kind.REFUSED)


def run(suite: str, names: list[str], folder: Path, store: str) -> Report:
    module = importlib.import_module(f"conformance.{suite}")
    folder.mkdir(parents=True, exist_ok=True)
    zoo = folder / "zoo.toml"
    zoo.write_text(tomli_w.dumps({"models": {name: module.write(name, folder) for name in names}}))
    order = run_options.make([str(zoo)], name=suite, require="verified", time_limits=["5m"])
    return runs.report(driver.compile_zoo(store, order, driver.RunContext()))


def judge(suite: str, report: Report, total: int, *, update: bool) -> bool:
    """Only a refusal may be a known failure."""
    file = KNOWN / f"{suite}.toml"
    if update:
        triage.update_known(file, report)
    found = triage.triage(report, triage.read_known(file))
    kinds = Counter(group.kind for group in found.groups for _ in group.jobs)
    right, rest = found.jobs - found.failed, "".join(f", {count} {kind}" for kind, count in kinds.items())
    print(f"{suite}: {found.jobs} of {total} cases run; {right} right ({right / found.jobs:.1%}){rest}", flush=True)
    for surprise in found.surprises or ():
        print(f"  {surprise.model} {summaries.change(surprise)}")
    grave = [group for group in found.groups if group.kind not in _REFUSALS]
    for group in grave:
        print(f"  {summaries.few(model for model, _ in group.jobs)}: {group.example}")
    return found.is_clean and not grave


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--sample", type=int, metavar="N", help="only so many cases of each, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", metavar="CASE", help="only this case; repeatable")
    parser.add_argument("--update", action="store_true", help="write what was found to the known failures")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the cases and their store here")
    asked = parser.parse_args()
    if wrong := set(asked.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(wrong))}")
    passed = []
    with tempfile.TemporaryDirectory(prefix="dawn-conformance-") as temporary:
        folder = (asked.keep or Path(temporary)).resolve()
        for suite in asked.suites or SUITES:
            every = importlib.import_module(f"conformance.{suite}").names()
            # A larger sample holds every smaller one of the same seed.
            shuffled = random.Random(asked.seed).sample(sorted(every), len(every))
            if names := sorted([name for name in shuffled if name in (asked.only or [name])][: asked.sample]):
                report = run(suite, names, folder / suite, str(folder / "store"))
                passed.append(judge(suite, report, len(every), update=asked.update))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
