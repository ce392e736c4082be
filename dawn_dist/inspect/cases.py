"""A failure apart from its run: one text, and the stages to take it through."""

import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import Struct

from dawn_dist.artifacts.records import Failure
from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import user_files
from dawn_dist.inspect.memory import MemoryBlobs
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.overrides import SCRIPT
from dawn_dist.plan.triton_calls import CONFIGURATION
from dawn_dist.scheduler.cache import code
from dawn_dist.scheduler.process import process_pool
from dawn_dist.scheduler.process.limits import Limits
from dawn_dist.stages.contract import Parts, Request
from dawn_dist.stages.pipeline import PIPELINE, STAGES, Stage

FORMAT = 1
MANIFEST = "repro.json"
FILES = {
    "import.ir": "torch.mlir",
    "import.signature": "signature.json",
    "linalg.ir": "linalg.mlir",
    "partition.kernel": "kernel.mlir",
    "schedule.ir": "scheduled.mlir",
    "llvm.ir": "kernel.ll",
    SCRIPT: "script.mlir",
    CONFIGURATION: "configuration.mlir",
}


class Case(Struct, frozen=True):
    first: str
    """The stage to start with. The last is that of `failure`."""
    failure: Failure
    target: Target | None
    options: dict[str, dict[str, str]]
    """The keys are names of stages."""
    dims: tuple[int, ...]
    """For a kernel with a wrong result, the values of its symbols."""
    seconds: float
    memory: int | None
    versions: dict[str, str]
    custom: tuple[str, ...] = ()
    """The inputs that are the user's script and plugins."""
    format: int = FORMAT


def apply(stage: Stage, texts: Mapping[str, bytes], request: Request, limits: Limits) -> dict[str, bytes] | Failure:
    """In a child process. `texts` are the inputs, and a part that is no blob is given as it is."""
    blobs = MemoryBlobs()
    request = replace(request, inputs={name: blobs.put(text) for name, text in texts.items()})
    with process_pool.for_request("repro", code.current(), request) as child:
        made = child.run(stage, request, blobs, limits, threading.Event())
    if isinstance(made, Failure):
        return made
    assert isinstance(made, dict)
    parts: Parts = made
    return {name: blobs.kept.get(part, part.encode()) for name, part in parts.items()}


def attempt(case: Case, texts: Mapping[str, bytes]) -> Failure | None:
    """How the stages fail on these texts, which are named as a stage's inputs are."""
    have, limits = dict(texts), Limits(case.seconds, case.memory)
    for stage in PIPELINE[PIPELINE.index(STAGES[case.first]) : PIPELINE.index(STAGES[case.failure.stage]) + 1]:
        if stage.name == "link":
            continue
        options = case.options.get(stage.name, {})
        if stage.name == "verify":
            stage, options = (
                replace(stage, module="dawn_dist.stages.verify.alone"),
                {"dims": " ".join(map(str, case.dims))},
            )
        if isinstance(made := apply(stage, have, Request({}, case.target, options), limits), Failure):
            return made
        have |= {f"{stage.name}.{part}": data for part, data in made.items()}
    return None


def is_alike(one: Failure, other: Failure | None) -> bool:
    """Sizes and numbers of ops change as a text is cut down, and so do the elements at which a result is wrong."""

    def essence(failure: Failure) -> object:
        words = failure.message.partition(":")[0] if failure.stage == "verify" else failure.message
        return failure.stage, failure.step, failure.signal, failure.limit, re.sub(r"[0-9]+", "", words)

    return other is not None and essence(one) == essence(other)


def write(folder: Path, case: Case, texts: Mapping[str, bytes]) -> None:
    for name, text in texts.items():
        (folder / _file(name)).write_bytes(text)
    (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(case)) + b"\n")


def read(folder: Path) -> tuple[Case, dict[str, bytes]]:
    if (folder / "store").is_dir():
        raise UsageError(f"{folder} holds a whole job; its README has the command that replays it")
    try:
        case = msgspec.json.decode(user_files.read_file(folder / MANIFEST), type=Case)
    except msgspec.DecodeError as error:
        raise UsageError(f"{folder / MANIFEST} is damaged: {error}") from None
    if case.format != FORMAT or not {case.first, case.failure.stage} <= STAGES.keys() - {"import", "link"}:
        raise UsageError(f"{folder / MANIFEST} is not in a format that this Dawn reads")
    names = (*needs(case.first, case.failure.stage), *case.custom)
    return case, {name: user_files.read_file(folder / _file(name)) for name in names}


def _file(name: str) -> str:
    return FILES.get(name) or Path(name).name


def needs(first: str, last: str) -> list[str]:
    """The texts that a case starts from. A wrong result is judged by the kernel's Linalg."""
    return list(dict.fromkeys([*STAGES[first].reads, *(["partition.kernel"] if last == "verify" else [])]))
