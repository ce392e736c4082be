"""From what `dawn lower` was asked to the options and the model of a run."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dawn_dist.artifacts.blobs import digest_of
from dawn_dist.artifacts.runs import NO_TARGET, Lowering, ModelRequest, RunOptions
from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import custom, settings, user_files
from dawn_dist.frontends.config.checks import at
from dawn_dist.ir.passes import pipelines
from dawn_dist.plan.overrides import UserFile
from dawn_dist.stages.pipeline import LOWER, LOWERING


@dataclass(frozen=True)
class LowerRequest:
    order: RunOptions
    model: ModelRequest
    source: bytes


def make(
    file: str,
    pipeline: str,
    *,
    tool: str | None = None,
    plugins: Sequence[str] = (),
    patterns: bool = True,
    name: str | None = None,
    time_limit: str | None = None,
    memory_limit: str | None = None,
) -> LowerRequest:
    here = Path.cwd()
    with at("--pipeline"):
        passes = pipelines.passes(pipeline)
    if tool is not None and plugins:
        raise UsageError("a plugin's passes run in the built-in bindings; leave out --opt or --plugin")
    path = user_files.locate(file, here)
    if not (source := user_files.read_file(path)).strip():
        raise UsageError(f"{user_files.shown(path)!r} is empty")
    lowering = Lowering(UserFile(str(path), digest_of(source)), passes, None if tool is None else _find(tool), patterns)
    model = ModelRequest(
        Path(file).stem, {}, (NO_TARGET,), plugins=custom.plugins(list(plugins), here), lowering=lowering
    )
    order = RunOptions(
        (file,),
        str(here),
        to=LOWER.name,
        name=name,
        time_limits=_limits("time_limit", time_limit),
        memory_limits={stage: int(size) for stage, size in _limits("memory_limit", memory_limit).items()},
    )
    return LowerRequest(order, model, source)


def _find(tool: str) -> str:
    """A link is not followed, since a program may act on the name that it is called by."""
    if found := shutil.which(os.path.expanduser(tool)):  # noqa: PTH111
        return str(Path(found).absolute())
    cause = "is no program that can be run" if os.sep in tool else "is not on PATH"
    raise UsageError(f"--opt: {tool!r} {cause}; leave it out to use the built-in bindings")


def _limits(key: str, text: str | None) -> dict[str, float]:
    with at(f"--{key.replace('_', '-')}"):
        return {} if text is None else dict.fromkeys(LOWERING, settings.READERS[key](text)["import"])
