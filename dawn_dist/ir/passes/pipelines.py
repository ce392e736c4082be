"""MLIR's textual pass pipelines, cut into single passes. Importing this loads no compiler."""

import re
from collections.abc import Iterator

from dawn_dist.errors import UsageError

MODULE = "builtin.module"
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)
_NESTED = re.compile(r"([\w.$-]+)\s*\((.*)\)", re.DOTALL)
_PASS = re.compile(r"\w[\w.-]*\s*(?:\{.*\})?", re.DOTALL)
_ANCHORS = re.compile(r"(?:[\w.$-]+\()*")
_DEEPEST = 32


def split(pipeline: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(pipeline):
        depth += (token in ("(", "{")) - (token in (")", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def passes(pipeline: str) -> tuple[str, ...]:
    """Each pass inside the ops that it is nested in, as in `func.func(cse)`. The outermost module may be left out."""
    parts = split(pipeline)
    if len(parts) == 1 and (whole := _NESTED.fullmatch(parts[0])) and whole[1] in (MODULE, "any"):
        parts = split(whole[2])
    if not (found := tuple(_flattened(parts, 0))):
        raise UsageError("it has no passes; write them as in 'canonicalize,func.func(cse)'")
    return found


def name(one: str) -> str:
    """Of one of `passes`, without its anchors and options."""
    return re.split(r"[\s{)]", _ANCHORS.sub("", one, count=1), maxsplit=1)[0]


def _flattened(parts: list[str], depth: int) -> Iterator[str]:
    for part in parts:
        tokens = _TOKEN.findall(part)
        is_closed = (tokens.count("("), tokens.count("{")) == (tokens.count(")"), tokens.count("}"))
        if is_closed and depth < _DEEPEST and (nested := _NESTED.fullmatch(part)):
            yield from (f"{nested[1]}({inner})" for inner in _flattened(split(nested[2]), depth + 1))
        elif is_closed and _PASS.fullmatch(part) and "\0" not in part:
            yield part
        else:
            raise UsageError(f"{part[:200]!r} is not a pass; write them as in 'cse,func.func(inline{{option=1}})'")
