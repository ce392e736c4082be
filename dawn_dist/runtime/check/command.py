"""The check's arguments and its tables, with the standard library alone."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence

from dawn_dist.plan import codec
from dawn_dist.plan.verdict import Status
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.runtime.check import thin
from dawn_dist.runtime.check.benchmark import Timed
from dawn_dist.runtime.check.examination import CheckReport, examine
from dawn_dist.runtime.errors import LoadError


def main(arguments: Sequence[str] | None = None) -> int:
    """0 if every program ran and matched, 1 if one did not, and 2 for bad usage or a file that is no program."""
    options = _parser().parse_args(arguments)
    reports = []
    try:
        # A mistyped name should not come to light only after the other programs have run.
        paths = []
        for path in options.programs:
            paths += _programs(path)
        for path in paths:
            reports.append(examine(path, device=options.device, seconds=options.seconds, tolerance=options.tolerance))
            if not options.json:
                print(*_lines(reports[-1]), "", sep="\n", flush=True)
    except (LoadError, OSError) as error:
        problem = f"cannot read {path}: {error.strerror}" if isinstance(error, OSError) else error
        print(f"error: {problem}", file=sys.stderr)
        return 2
    verified = sum(report.status is Status.VERIFIED for report in reports)
    print(codec.encode(reports).decode() if options.json else f"{verified} of {len(reports)} verified")
    return int(verified < len(reports))


def _programs(path: str) -> list[str]:
    """A file, or the programs in a folder. Of those, any for other chips are left out, unless all are."""
    folder = archive.expanded(path)
    found = sorted(str(each) for each in folder.rglob("*") if each.suffix in (".dawn", thin.SUFFIX) and each.is_file())
    targets = {}
    for each in found or [path]:
        with archive.opened(each) as file:
            targets[each] = file.linked().target
    return [each for each, target in targets.items() if host.why_not(target) is None] or list(targets)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dawn_dist.runtime.check",
        description="Runs exported programs on their device, compares them with their stored references, times them, "
        "and times their matmuls beside cuBLAS or rocBLAS.",
    )
    parser.add_argument("programs", nargs="+", metavar="PROGRAM.dawn", help="what `dawn export` wrote, or a folder")
    parser.add_argument("--device", type=_whole, metavar="N", help="the GPU's number (default: the first that fits)")
    parser.add_argument("--seconds", type=_amount, default=1.0, help="how long to time each program (default: 1)")
    parser.add_argument(
        "--tolerance", type=_amount, default=comparison.TOLERANCE, help="as in a zoo file (default: that of verify)"
    )
    parser.add_argument("--json", action="store_true", help="print a list of reports")
    return parser


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number from 0 up")


def _lines(report: CheckReport) -> Iterator[str]:
    outcome = f"{report.status} on {report.hardware}" if report.hardware else "not run"
    yield f"{report.path} ({report.target}): {outcome}"
    if report.reason:
        yield f"  {report.reason}"
    if latency := report.latency:
        yield (
            f"  error {report.error:.2g}; a call takes {latency.median_ms:.3f} ms "
            f"(median of {latency.calls}, from {latency.minimum_ms:.3f} to {latency.maximum_ms:.3f})"
        )
    if not report.products:
        return
    name = report.library
    header = ("kernel", "matmul (M x N x K)", "launches", "Dawn us", "TFLOP/s", f"{name} us", "TFLOP/s", f"of {name}")
    rows = [header, *map(_row, report.products)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (c.ljust(w) if i < 2 else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        yield "  " + "  ".join(cells)
    for note in dict.fromkeys(timed.note for timed in report.products if timed.note):
        yield f"  no time for {name} where there is a dash: {note}"


def _row(timed: Timed) -> tuple[str, ...]:
    matmul, ours, theirs = timed.product, timed.microseconds, timed.library_microseconds

    def figures(microseconds: float | None) -> tuple[str, str]:
        rate = f"{matmul.operations / microseconds / 1e6:.1f}" if matmul and microseconds else "-"
        return "-" if microseconds is None else f"{microseconds:.1f}", rate

    shape = "-"
    if matmul:
        batch = f"{matmul.batch} of " if matmul.batch > 1 else ""
        shape = f"{batch}{matmul.rows}x{matmul.columns}x{matmul.depth} {matmul.dtype}"
        shape += "" if matmul.result is matmul.dtype else f" to {matmul.result}"
    share = f"{theirs / ours:.0%}" if theirs and ours else "-"
    return timed.kernel, shape, str(timed.launches), *figures(ours), *figures(theirs), share
