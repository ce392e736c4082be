"""Measures how a program fares when it shares its cores, and prints a Markdown table.

    python benchmarks/sharing.py PROGRAM.dawn [--threads N] [--rounds N] [--seconds S]

The program is what `dawn export` wrote. The busy processes may run on every CPU that this one may.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

from dawn_dist.errors import DawnError
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.runtime.reference import read_tensors

CASES = {
    "Alone": (0, 1),
    "Beside one busy process": (1, 1),
    "Beside two busy processes": (2, 1),
    "From two Python threads": (0, 2),
    "From four Python threads": (0, 4),
}
"""The number of busy processes, and of callers."""
SPIN = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: sum(range(10**6))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("--threads", type=int, help="default: the CPUs that this process may use")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of calls for each case in each round")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    try:
        program = archive.load(options.program, threads=options.threads)
        with archive.opened(options.program) as file:
            call = partial(program, *read_tensors(file.reference().examples[0].inputs, file.read))
            if mismatch := comparison.check(program, file.reference(), file.read).mismatch:
                sys.exit(f"{options.program} is wrong: {mismatch}")
    except DawnError as error:
        parser.error(str(error))

    times: dict[str, list[float]] = {case: [] for case in CASES}
    for _ in range(options.rounds):
        for case, (processes, callers) in CASES.items():
            with busy(processes), ThreadPoolExecutor(callers) as threads:
                for each in threads.map(lambda _: calls_for(call, options.seconds), range(callers)):
                    times[case] += each
    print("| Case | Median, ms | 99th percentile, ms | Calls a second |\n|---|--:|--:|--:|")
    for case, taken in times.items():
        median, tail = statistics.median(taken), sorted(taken)[len(taken) * 99 // 100]
        print(f"| {case} | {median * 1e3:.1f} | {tail * 1e3:.1f} | {CASES[case][1] / statistics.mean(taken):.0f} |")
    first, second = idle_ms(call)
    print(
        f"\nAfter a call, the process uses {first:.1f} ms of CPU time in the first second and {second:.2f} ms in the "
        f"next. {host.describe(program.threads)}."
    )


@contextmanager
def busy(count: int) -> Iterator[None]:
    """They also end if this process is killed."""
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-Sc", SPIN], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout is not None
            process.stdout.readline()
        yield


def calls_for(call: Callable[[], object], seconds: float) -> list[float]:
    times, deadline = list[float](), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return times


def idle_ms(call: Callable[[], object]) -> list[float]:
    """The CPU time of all threads in each of the two seconds after a call."""
    call()
    used = []
    for _ in range(2):
        before = time.process_time()
        time.sleep(1)
        used.append((time.process_time() - before) * 1e3)
    return used


if __name__ == "__main__":
    main()
