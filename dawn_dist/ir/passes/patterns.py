"""Which rewrite pattern replaced an op, from MLIR's action log.

The Python bindings have no hook for actions, so the pass is run again in `torch-mlir-opt`, which has only the passes
of the torch dialect. The log lists every pattern that was tried, and not whether it matched. But if an op is gone after
the pass, the last pattern that was tried on it is the one that took it.
"""

import re
import subprocess
from collections.abc import Collection
from importlib import metadata

from dawn_dist.plan.frames import Rewrite

_OPT = "torch_mlir/_mlir_libs/torch-mlir-opt"
_TRIED = re.compile(r"begins[^\n]*`apply-pattern pattern: (?P<pattern>[^\n]*?)`? \([^\n]*?\"?(?P<op>torch\.[\w.]+)")
_OP = re.compile(r'= (torch\.(?:aten|prims)\.[\w.]+) .* loc\("op":(\d+):0\)$', re.MULTILINE)
_NAMESPACE = re.compile(r"(?:\(anonymous namespace\)|\{anonymous\}|\w+)::")


def applied(pipeline: str, before: str, after: str, places: Collection[int]) -> tuple[Rewrite, ...]:
    """Of the ops at these places that the pass took away."""
    if "torch" not in pipeline:
        return ()  # `canonicalize` also folds and erases, which the log does not show.
    was, left = ({(int(place), op) for op, place in _OP.findall(text)} for text in (before, after))
    gone = sorted((place, op) for place, op in was - left if place in places)
    logs = {place: _last_tried(pipeline, before, place) for place in {place for place, _ in gone}}
    return tuple(Rewrite(place, op, logs[place][op]) for place, op in gone if logs[place].get(op))


def _last_tried(pipeline: str, text: str, place: int) -> dict[str, str]:
    tool = str(metadata.distribution("torch-mlir").locate_file(_OPT))
    options = ["--mlir-disable-threading", "--log-actions-to=-", f"--log-mlir-actions-filter=op:{place}:0"]
    command = [tool, f"--pass-pipeline={pipeline}", *options, "-o", "/dev/null"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    return {found["op"]: _NAMESPACE.sub("", found["pattern"]) for found in _TRIED.finditer(done.stdout)}
