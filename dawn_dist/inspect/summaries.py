"""A run as JUnit XML and as Markdown, for a CI service to show."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from dawn_dist.errors import first_few
from dawn_dist.inspect import triage
from dawn_dist.inspect.runs import Report
from dawn_dist.inspect.triage import Surprise, Triage

_MOST_NAMED = 5


def junit(report: Report, found: Triage) -> str:
    """A known failure is a skipped test, and a known failure that is gone is a failed one."""
    surprises = {(each.model, each.target): each for each in found.surprises or ()}
    suite = ElementTree.Element("testsuite", name=_plain(report.name or report.run), time=str(report.seconds))
    for result in report.results:
        case = ElementTree.SubElement(suite, "testcase", classname=_plain(result.target), name=_plain(result.model))
        surprise, cause = surprises.get((result.model, result.target)), triage.cause(result)
        if surprise or (cause and found.surprises is None):
            failure = ElementTree.SubElement(case, "failure", message=_plain(change(surprise) if surprise else cause))
            failure.text = _plain(result.error or result.reason)
        elif cause or not result.status.is_final:
            ElementTree.SubElement(case, "skipped", message=_plain(f"known: {cause}" if cause else "not finished"))
        else:
            ElementTree.SubElement(case, "system-out").text = result.status
    for name, tag in {"tests": "testcase", "failures": "failure", "skipped": "skipped"}.items():
        suite.set(name, str(len(suite.findall(f".//{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def markdown(report: Report, found: Triage) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(r.status for r in report.results).items())
    jobs = (
        (r.model, r.target, r.status, _figure(r.max_error, ".2g"), _figure(r.latency_ms, ".3f")) for r in report.results
    )
    sections = [
        f"# Run {_escaped(report.name or report.run)}\n\n{counts}.\n",
        _table(
            "Changes", ("Model", "Target", "Change"), ((s.model, s.target, change(s)) for s in found.surprises or ())
        ),
        _table(
            "Failures",
            ("Jobs", "Cause", "Models"),
            ((len(g.jobs), g.cause, few(m for m, _ in g.jobs)) for g in found.groups),
        ),
        _table(
            "Missing ops",
            ("Op", "Models", "Only this"),
            ((op.name, len(op.blocks), op.alone) for op in found.missing_ops),
        ),
        _table("Jobs", ("Model", "Target", "Status", "Error", "Latency, ms"), jobs),
    ]
    return "\n".join(filter(None, sections))


def change(surprise: Surprise) -> str:
    if surprise.found is None:
        return f"no longer fails ({surprise.expected})"
    return f"newly fails: {surprise.found}" if surprise.expected is None else f"fails otherwise: {surprise.found}"


def few(names: Iterable[str]) -> str:
    return first_few(list(dict.fromkeys(names)), _MOST_NAMED)


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(_escaped(str(cell)) for cell in row)} |\n" for row in rows]
    return f"## {title}\n\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}\n{''.join(lines)}" if lines else ""


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#@]", r"\\\g<0>", _plain(text))


def _plain(text: str | None) -> str:
    """XML cannot hold a control character, even escaped."""
    return "".join(character if character.isprintable() else " " for character in text or "")
