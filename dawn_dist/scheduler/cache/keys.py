"""What a stage's output depends on."""

import platform
from functools import cache
from importlib import metadata

from dawn_dist.artifacts.records import Key
from dawn_dist.frontends.deps import installed
from dawn_dist.frontends.sources import UNFUSED, Kind
from dawn_dist.plan.overrides import PACKAGES, PLUGIN
from dawn_dist.plan.triton_calls import COMPILER
from dawn_dist.plugins import packages
from dawn_dist.scheduler.cache.code import PACKAGE, Code
from dawn_dist.stages.contract import Request
from dawn_dist.stages.pipeline import PIPELINE, Stage
from dawn_dist.targets import registry

NOT_INSTALLED = "not installed"
_ADDED_TARGET = "the source of "
_OWN_LIBRARIES = {"torch", *(tool for stage in PIPELINE for tool in stage.tools)}
"""Their versions stand for them in every key. A look at their thousands of files for each kernel would be slow."""


def key(stage: Stage, request: Request, code: Code, hardware: str | None = None) -> Key:
    own_tools = list(stage.tools)
    if request.target and stage.name == "codegen":
        own_tools += registry.tools(request.target.kind)
    if COMPILER in request.options:
        own_tools.append(request.options[COMPILER])
    if UNFUSED in reach(stage, request):
        own_tools += ["jax", "jaxlib"]  # Where they are installed, XLA is the reference for a file of StableHLO.
    return Key(
        stage=stage.name,
        inputs=dict(request.inputs),
        options=dict(request.options),
        target=request.target,
        code=code.digest(*reach(stage, request)),
        tools={"python": platform.python_version()} | {t: version(t) for t in own_tools} | foreign(request),
        hardware=hardware,
    )


def foreign(request: Request) -> dict[str, str]:
    """The versions of what a stage's plugins and an added target use, as they are now."""
    pending, found = request.options.get(PACKAGES, "").split(), {}
    if request.target and (name := request.target.entry_point):
        found[added_target(name)] = version(added_target(name))
        pending += packages.requirements(packages.TARGETS, name)
    distributions = installed.distributions() if pending else {}
    while pending:
        name = pending.pop()
        if name in found or name == PACKAGE.name:
            continue
        if name not in distributions or name.replace("_", "-") in _OWN_LIBRARIES:
            found[name] = version(name)
        else:
            found[name] = distributions[name].build()
            pending += distributions[name].requirements()
    return found


def reach(stage: Stage, request: Request) -> tuple[str, str | None]:
    """The module and the package that a stage's code starts from. Someone else's code may use any of Dawn."""
    target = request.target
    if (target and target.entry_point) or any(name.startswith(PLUGIN) for name in request.inputs):
        return stage.module, PACKAGE.name
    if stage.name == "import" and request.options.get("kind") == Kind.MLIR:
        return stage.module, UNFUSED
    return stage.module, registry.backend_package(target) if target else None


def added_target(name: str) -> str:
    """The tool that stands for the package which adds a target."""
    return _ADDED_TARGET + name


def version(tool: str) -> str:
    if tool.startswith(_ADDED_TARGET):
        return packages.source_digest(packages.TARGETS, tool.removeprefix(_ADDED_TARGET)) or NOT_INSTALLED
    return _installed_version(tool)


@cache
def _installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED
