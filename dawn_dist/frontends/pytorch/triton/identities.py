"""Gives each op of a kernel's TTIR its position as its location, and notes its Python line."""

import re
from pathlib import Path

import triton

from dawn_dist.plan.model import Op

_OP = re.compile(r'\s*(?:%[^=]* = )?"?([a-z_]+\.[\w.]+)')
_FILE = re.compile(r'"([^"]+)":(\d+):\d+')
_VARIABLE = re.compile(r'"\w+"(?=\()')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)")
_TRITON = str(Path(triton.__file__).parent)


def identified(text: str) -> tuple[str, tuple[Op, ...]]:
    """`text` has its locations in place. An op with a body has its own after its last closing brace."""
    lines, ops = text.splitlines(), list[Op]()
    open_ops: list[tuple[int, str]] = []
    for index, line in enumerate(lines):
        words = line.strip()
        if found := _OP.match(line):
            ops.append(Op(0, found[1].replace(".", "_"), found[1], "", "", ()))
            open_ops.append((len(ops), found[1]))
        position = open_ops[-1][0] if open_ops else 1
        lines[index], last = _relocated(line, position)
        if open_ops and not words.endswith("{") and not words.startswith("^"):
            _, kind = open_ops.pop()
            ops[position - 1] = Op(0, ops[position - 1].name, kind, "", _source(last), _shapes(line))
    return "\n".join(lines) + "\n", tuple(ops)


def _relocated(line: str, position: int) -> tuple[str, str]:
    """Also gives the last location that it had. A variable's name stays, since Triton names values by it."""
    done, last = "", ""
    while (start := line.find(" loc(")) >= 0:
        end = _closing(line, start + len(" loc"))
        last, place = line[start + len(" loc(") : end], f'"kernel":{position}:0'
        name = _VARIABLE.match(last)
        done, line = f"{done}{line[:start]} loc({f'{name[0]}({place})' if name else place})", line[end + 1 :]
    return done + line, last


def _closing(line: str, opening: int) -> int:
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[()]', line[opening:]):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            return opening + token.start()
    return len(line)


def _source(location: str) -> str:
    """The innermost line that is not in Triton's own library, as `tl.sum` is."""
    frames = _FILE.findall(location)
    own = [frame for frame in frames if not frame[0].startswith(_TRITON)] or frames
    return f"{own[0][0].rpartition('site-packages/')[2]}:{own[0][1]}" if own else ""


def _shapes(line: str) -> tuple[tuple[int, ...], ...]:
    """Of the last tensor that the op's type names."""
    return tuple(tuple(map(int, sizes.split("x")[:-1])) for sizes in _TENSOR.findall(line)[-1:])
