"""Gives each op of a kernel's TTIR its position as its location, and notes its Python line."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dawn_dist.plan.binaries import ENTRY
from dawn_dist.plan.model import Op
from dawn_dist.targets.triton import texts

_OP = re.compile(r'\s*(?:%[^=]* = )?"?([a-z_]+\.[\w.]+)')
_FILE = re.compile(r'"([^"]+)":(\d+):\d+')
_VARIABLE = re.compile(r'"\w+"(?=\()')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)")
_TRITON = "/triton/language/"


class Names:
    """Numbers a name from its second use on, as PyTorch's graphs do."""

    def __init__(self) -> None:
        self._uses = Counter[str]()

    def unused(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"


def as_launched(ops: Sequence[Op], launch: Op, first: int, names: Names) -> list[Op]:
    """A kernel's ops as the model's, with ids from `first` on."""
    shared: dict[str, Any] = {"module": launch.module, "part_of": launch.part_of, "launched_by": launch.id}
    return [replace(op, id=op_id, name=names.unused(op.name), **shared) for op_id, op in enumerate(ops, first)]


def identified(module: Any, files: Mapping[str, str]) -> tuple[str, tuple[Op, ...]]:
    """The kernel's text, and its ops with no ids yet. `files` has the paths of those that Triton knows by other names.

    An op with a body has its location after its last closing brace.
    """
    text = texts.with_locations_in_place(module.str()).replace(f"@{module.get_entry_func_name()}(", f"@{ENTRY}(")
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
            ops[position - 1] = Op(0, ops[position - 1].name, kind, "", _source(last, files), _shapes(line))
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


def _source(location: str, files: Mapping[str, str]) -> str:
    """The innermost line that is not in Triton's own library, as `tl.sum` is."""
    frames = [(files.get(file, file), line) for file, line in _FILE.findall(location)]
    own = [frame for frame in frames if _TRITON not in frame[0]] or frames
    return f"{own[0][0].rpartition('site-packages/')[2]}:{own[0][1]}" if own else ""


def _shapes(line: str) -> tuple[tuple[int, ...], ...]:
    """Of the last tensor that the op's type names."""
    return tuple(tuple(map(int, sizes.split("x")[:-1])) for sizes in _TENSOR.findall(line)[-1:])
