"""What a model's overrides and plugins add to each stage's request."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dawn_dist.artifacts.blobs import BlobStore, LostBlobError, digest_of
from dawn_dist.artifacts.runs import ModelRequest
from dawn_dist.errors import UsageError
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Kernel, KernelClass, Plan
from dawn_dist.plan.model import Digest
from dawn_dist.plan.overrides import PACKAGES, PLUGIN, SCRIPT, TILE, Override, is_passes
from dawn_dist.plan.triton_calls import COMPILER, TRITON
from dawn_dist.stages.contract import Request


@dataclass(frozen=True)
class Additions:
    inputs: dict[str, Digest] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)

    def added_to(self, request: Request) -> Request:
        return Request({**request.inputs, **self.inputs}, request.target, {**request.options, **self.options})


def plugins(model: ModelRequest) -> Additions:
    packages = " ".join(sorted({package for file in model.plugins for package in file.packages}))
    return Additions(
        {PLUGIN + file.name: file.digest for file in model.plugins}, {PACKAGES: packages} if packages else {}
    )


class Custom:
    """The user's overrides for one job, whose target the user calls `name`."""

    def __init__(self, model: ModelRequest, name: str, target: Target) -> None:
        tiled = [Override("schedule", TILE, model.tile)] if model.tile and target.kind != "cpu" else []
        self.overrides = [*tiled, *(each for each in model.custom if each.target in (None, name, target.kind))]
        self._plugins = plugins(model)

    def of(self, stage: str, kernel: Kernel | None = None) -> Additions:
        """A stage gets the plugins only if it is given passes, so that editing one reruns nothing else."""
        chosen = {each.key: each for each in self.overrides if each.stage == stage and _fits(each, kernel)}
        options = {key: each.value for key, each in chosen.items() if each.value or key.startswith("replace.")}
        options |= {COMPILER: TRITON} if kernel and kernel.kind is KernelClass.TRITON else {}
        inputs = {SCRIPT: script.file.digest} if (script := chosen.get(SCRIPT)) and script.file else {}
        if self._plugins.inputs and any(is_passes(key) and value for key, value in options.items()):
            return Additions(inputs | self._plugins.inputs, options | self._plugins.options)
        return Additions(inputs, options)

    def missing_kernel(self, plan: Plan) -> str | None:
        ids = (each.kernel for each in self.overrides if each.kernel and each.kernel not in tuple(KernelClass))
        return next((start for start in ids if not any(kernel.id.startswith(start) for kernel in plan.kernels)), None)


def _fits(override: Override, kernel: Kernel | None) -> bool:
    wanted = override.kernel or (KernelClass.CONTRACTION if override.key == TILE else None)
    if wanted is None:
        return kernel is None or kernel.kind is not KernelClass.TRITON
    return kernel is not None and (kernel.kind == wanted or kernel.id.startswith(wanted))


def store_files(models: Iterable[ModelRequest], blobs: BlobStore) -> None:
    """Puts the plugins and scripts that the store lacks."""
    for file in {file for model in models for file in model.files}:
        try:
            blobs.get(file.digest)
        except LostBlobError:
            data = Path(file.path).read_bytes() if Path(file.path).is_file() else None
            if data is None or digest_of(data) != file.digest:
                cause = "is not in the store, and the file is not as it was"
                raise UsageError(f"{file.path} {cause}; compile again, or give it with `dawn rerun --set`") from None
            blobs.distrust([file.digest])
            blobs.put(data)
