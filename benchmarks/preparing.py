"""Prepares what each engine runs for a model, and times the compilers on the way."""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import engines
import harness
import numpy as np
import onnx
from engines import EngineConfig, Inputs

from dawn_dist.frontends import registry
from dawn_dist.frontends.config.zoo import Model
from dawn_dist.frontends.sources import Kind
from dawn_dist.plan import codec
from dawn_dist.plan.model import Signature
from dawn_dist.runtime import archive, comparison, host
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array
from dawn_dist.targets import registry as targets

_IREE = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-opt-level=O3",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-stack-allocation-limit=262144",
)
_IREE_SETTINGS = {"data tiling": ("--iree-opt-data-tiling",), "plain": ()}
_IREE_OPSET = 17
"""The oldest that its importer is meant for."""


@dataclass
class ModelSetup:
    """The engines that run one model."""

    model: Model
    program: Path
    inputs: Path
    configs: list[EngineConfig] = field(default_factory=list)
    compile_seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[tuple[str, str], str] = field(default_factory=dict)
    """By engine and setting."""

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Holds an engine's outputs to the framework's, as `verify` does."""
        with archive.opened(self.program) as file:
            reference, signature = file.reference(), file.linked().plan.signature
            first = replace(reference, examples=reference.examples[:1])
            tolerance = self.model.tolerance or comparison.TOLERANCE
            return comparison.check(_Answers(signature, tuple(outputs)), first, file.read, tolerance).mismatch


@dataclass
class _Answers:
    signature: Signature
    outputs: tuple[Array, ...]

    def __call__(self, *_: object) -> tuple[Array, ...]:
        return self.outputs


def prepare(model: Model, options: argparse.Namespace) -> ModelSetup:
    (source,) = replace(model, targets=(options.target,)).imports()
    model, program = replace(model, source=source), harness.exported(model.name, options, options.target)
    folder = harness.export_folder(model, program, options.cache).with_suffix(".peers")
    folder.mkdir(exist_ok=True)
    found = ModelSetup(model, program, folder / "inputs.npz", [EngineConfig("Dawn", "", str(program))])
    inputs, written = _save_inputs(program, found.inputs), codec.encode(source.to_options()).decode()
    wanted, is_on_cpu = options.engines.__contains__, targets.kind(options.target) == "cpu"
    is_pytorch = source.framework in ("torch", "transformers")

    if is_pytorch:
        has_images = any(array.ndim == 4 for array in inputs.values())
        settings = {
            "PyTorch": ("plain", "channels last") if has_images else ("plain",),
            "Inductor": ("freezing", "max-autotune") if is_on_cpu else ("freezing", *engines.MODES),
        }
        device, cache = "cpu" if is_on_cpu else "cuda", str(folder / "inductor")
        found.configs += [
            EngineConfig(e, each, written, cache, device) for e in filter(wanted, settings) for each in settings[e]
        ]
    elif source.uses_jax and is_on_cpu and wanted("XLA"):
        found.configs.append(EngineConfig("XLA", "", written))
    if is_on_cpu and any(map(wanted, ("ONNX Runtime", "OpenVINO", "IREE"))):
        files = harness.onnx_exports(model, program, options.cache) if is_pytorch else _own_file(model)
        if wanted("ONNX Runtime"):
            found.configs += [
                EngineConfig("ONNX Runtime", f.stem, str(f), dimensions=_dimensions(f, inputs)) for f in files
            ]
        if wanted("OpenVINO"):
            found.configs += [EngineConfig("OpenVINO", file.stem, str(file)) for file in files]
        if files and wanted("IREE"):
            found.configs += _iree(files[0], folder, found, afresh=options.compile_time)
        if files and is_pytorch and options.compile_time:
            found.compile_seconds["Dawn, from ONNX"] = _dawn_seconds(str(files[0]))
    if options.compile_time:
        found.compile_seconds["Dawn"] = _dawn_seconds(options.zoo, f"--only={model.name}", f"--target={options.target}")
    found.configs = [config for config in found.configs if config.setting not in options.without]
    return found


def _save_inputs(program: Path, path: Path) -> Inputs:
    with archive.opened(program) as file:
        example, names = file.reference().examples[0], [spec.name for spec in file.linked().plan.signature.inputs]
        inputs = dict(zip(names, read_tensors(example.inputs, file.read), strict=True))
    np.savez(path, **inputs)
    return inputs


def _own_file(model: Model) -> list[Path]:
    source, _ = registry.fetch(model.source)
    return [Path(source.location)] if source.kind is Kind.ONNX else []


def _dimensions(path: Path, inputs: Inputs) -> dict[str, int]:
    """Dawn's program has the example's sizes, so ONNX Runtime may know them too."""
    declared = (spec for spec in onnx.load(path, load_external_data=False).graph.input if spec.name in inputs)
    axes = (pair for s in declared for pair in zip(s.type.tensor_type.shape.dim, inputs[s.name].shape, strict=True))
    return {axis.dim_param: size for axis, size in axes if axis.dim_param}


def _iree(path: Path, folder: Path, found: ModelSetup, *, afresh: bool) -> list[EngineConfig]:
    """Its compile time is that of the import and of the quicker setting."""
    key = harness.short_digest(codec.encode((version("iree-base-compiler"), _IREE, _IREE_SETTINGS, host.processor())))
    modules = {setting: folder / f"{setting}-{key}.vmfb" for setting in _IREE_SETTINGS}
    if afresh or not all(module.exists() for module in modules.values()):
        opsets = {each.domain: each.version for each in onnx.load(path, load_external_data=False).opset_import}
        upgrade = [f"--opset-version={_IREE_OPSET}"] if opsets.get("", _IREE_OPSET) < _IREE_OPSET else []

        def attempt(setting: str, *command: str | Path) -> float:
            try:
                return _seconds(*command)
            except subprocess.CalledProcessError as error:
                found.failures["IREE", setting] = next(
                    (line for line in error.stderr.splitlines() if "rror" in line), str(error)
                )
                return math.inf

        for module in modules.values():
            module.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            text = Path(scratch) / "model.mlir"
            seconds = attempt("import", _tool("iree-import-onnx"), path, *upgrade, "-o", text)
            if math.isfinite(seconds):
                command = _tool("iree-compile"), text, *_IREE
                seconds += min(attempt(s, *command, *flags, "-o", modules[s]) for s, flags in _IREE_SETTINGS.items())
        if afresh and math.isfinite(seconds):
            found.compile_seconds["IREE"] = seconds
    return [EngineConfig("IREE", setting, str(module)) for setting, module in modules.items() if module.exists()]


def _dawn_seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as store:
        return _seconds(sys.executable, "-m", "dawn_dist", "compile", *arguments, "--to=link", f"--store={store}")


def _tool(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def _seconds(*command: str | Path) -> float:
    begun = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, text=True)
    return time.perf_counter() - begun
