"""What peers.py found, as tables and as a chart."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path

_PACKAGES = ("onnxruntime", "openvino", "iree-base-compiler", "torch", "jax")
_COMPILERS = (("Dawn, from ONNX", "IREE"), ("Dawn", "Inductor"))
_COLOURS = {
    "Dawn": "#d55e00",
    "ONNX Runtime": "#0072b2",
    "OpenVINO": "#cc79a7",
    "IREE": "#009e73",
    "Inductor": "#56b4e9",
    "PyTorch": "#999999",
}


@dataclass(frozen=True)
class Result:
    setting: str
    rounds: list[float]
    """Each one's median, in milliseconds."""
    first_seconds: float
    """From before its library is imported to its first result."""
    peak_mib: float

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)


@dataclass(frozen=True)
class ModelResults:
    model: str
    results: dict[str, Result]
    compile_seconds: dict[str, float]
    failures: dict[tuple[str, str], str]
    """By engine and setting."""
    operations: int | None

    @property
    def ratio(self) -> float | None:
        """Dawn's time over the fastest peer's."""
        peers = [result.ms for engine, result in self.results.items() if engine != "Dawn"]
        return self.results["Dawn"].ms / min(peers) if peers else None


def tables(models: Sequence[ModelResults], hardware: str, peak: float | None) -> str:
    engines = _engines(models)

    def cells(model: ModelResults, text: Callable[[Result], str]) -> list[str]:
        absent = {engine: "fails" for engine, _ in model.failures}
        return [text(model.results[e]) if e in model.results else absent.get(e, "") for e in engines]

    def share(model: ModelResults) -> str:
        is_known = peak and model.operations
        return f"{model.operations / model.results['Dawn'].ms / 1e6 / peak:.0%}" if is_known else ""

    def spread(result: Result) -> str:
        return f"{result.ms:.1f} ({min(result.rounds):.1f}–{max(result.rounds):.1f})"

    ratios = [model.ratio for model in models if model.ratio]
    rows = [[s.model, *cells(s, spread), f"{s.ratio:.2f}" if s.ratio else "", share(s)] for s in models]
    mean = ["Geometric mean", *[""] * len(engines), f"{statistics.geometric_mean(ratios):.2f}" if ratios else "", ""]
    starts = ([s.model, *cells(s, lambda r: f"{r.first_seconds:.2f} s, {r.peak_mib:,.0f} MiB")] for s in models)
    parts = [
        _table(["Latency, ms", *engines, "Dawn ÷ fastest peer", "Dawn's share of peak"], [*rows, mean]),
        _table(["To the first result; peak memory", *engines], starts),
        _table(["Fastest setting", *engines], ([s.model, *cells(s, lambda r: r.setting)] for s in models)),
        *([_compile_table(models)] if any(model.compile_seconds for model in models) else []),
        *(
            f"{', '.join(filter(None, config))}: fails on {s.model} with `{why[:160]}`"
            for s in models
            for config, why in s.failures.items()
        ),
        f"{hardware}{f', with a measured peak of {peak:.0f} GFLOP/s' if peak else ''}. {_versions()}.",
    ]
    return "\n\n".join(parts)


def _compile_table(models: Sequence[ModelResults]) -> str:
    def row(name: str, chosen: Sequence[ModelResults]) -> list[str]:
        cells = [name]
        for pair in _COMPILERS:
            both = [each.compile_seconds for each in chosen if each.compile_seconds.keys() >= set(pair)]
            ours, theirs = (sum(times[engine] for times in both) for engine in pair)
            cells += [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"] if both else [""] * 3
        return cells

    header = [
        "Compiling, s",
        "Dawn, from ONNX",
        "IREE",
        "IREE ÷ Dawn",
        "Dawn, from PyTorch",
        "Inductor",
        "Inductor ÷ Dawn",
    ]
    return _table(header, [*(row(each.model, [each]) for each in models), row("Together", models)])


def draw(models: Sequence[ModelResults], path: Path) -> None:
    """Each engine's time as a multiple of Dawn's, with its fastest and slowest round."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    engines, figure = _engines(models), Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(engines)
    for number, engine in enumerate(engines):
        present = [(n, s.results[engine], s.results["Dawn"].ms) for n, s in enumerate(models) if engine in s.results]
        places = [n + (number - (len(engines) - 1) / 2) * width for n, _, _ in present]
        heights = [result.ms / ours for _, result, ours in present]
        spread = [[abs(end(result.rounds) - result.ms) / ours for _, result, ours in present] for end in (min, max)]
        bars = axes.bar(places, heights, width, yerr=spread, label=engine, color=_COLOURS.get(engine), ecolor="#444444")
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.set_xticks(range(len(models)), [f"{s.model}\n{s.results['Dawn'].ms:.1f} ms" for s in models])
    axes.set_ylabel("Time, as a multiple of Dawn's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dawn"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _engines(models: Sequence[ModelResults]) -> list[str]:
    entered = ([*model.results, *(engine for engine, _ in model.failures)] for model in models)
    return list(dict.fromkeys(chain.from_iterable(entered)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _versions() -> str:
    found = []
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)
