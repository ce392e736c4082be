"""Prepares what each engine runs for a model, and times the compilers on the way."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import engines
import numpy as np
import racing
from engines import Entrant

from dawn_dist.frontends import registry
from dawn_dist.frontends.sources import Kind
from dawn_dist.frontends.zoo import Model
from dawn_dist.plan import codec
from dawn_dist.runtime import archive
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.runtime.tensors import Array

_IREE = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-opt-level=O3",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-stack-allocation-limit=262144",
)
_IREE_SETTINGS = {"data tiling": ("--iree-opt-data-tiling",), "plain": ()}


@dataclass
class Field:
    """All who run one model."""

    model: Model
    example: Path
    """A folder with the inputs and the framework's answers."""
    entrants: list[Entrant] = field(default_factory=list)
    compile_seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def prepare(model: Model, options: argparse.Namespace) -> Field:
    program, source = (
        racing.exported(model.name, options, options.target),
        codec.encode(model.source.to_options()).decode(),
    )
    folder = racing.export_folder(model, program, options.cache).with_suffix(".peers")
    folder.mkdir(exist_ok=True)
    found, inputs = Field(model, folder, [Entrant("Dawn", "", str(program))]), _save_example(program, folder)
    wanted, is_on_cpu = options.engines.__contains__, options.target == "cpu"
    is_pytorch = model.source.framework in ("torch", "transformers")

    if is_pytorch:
        has_images = any(array.ndim == 4 for array in inputs)
        device, cache = "cpu" if is_on_cpu else "cuda", str(folder / "inductor")
        for setting in ("plain", "channels last")[: 1 + has_images] * wanted("PyTorch"):
            found.entrants.append(Entrant("PyTorch", setting, source, cache, device))
        found.entrants += [Entrant("Inductor", "freezing", source, cache, device)] * wanted("Inductor")
    elif model.source.uses_jax and is_on_cpu:
        found.entrants += [Entrant("XLA", "", source)] * wanted("XLA")
    if is_on_cpu and (wanted("ONNX Runtime") or wanted("IREE")):
        files = racing.onnx_exports(model, program, options.cache) if is_pytorch else _own_file(model)
        found.entrants += [Entrant("ONNX Runtime", path.stem, str(path)) for path in files] * wanted("ONNX Runtime")
        if files and wanted("IREE"):
            found.entrants += _iree(files[0], folder, found, afresh=options.compile_time)
        if files and is_pytorch and options.compile_time:
            found.compile_seconds["Dawn, from ONNX"] = _dawn_seconds(str(files[0]))
    if options.compile_time:
        found.compile_seconds["Dawn"] = _dawn_seconds(options.zoo, f"--only={model.name}", f"--target={options.target}")
    return found


def _save_example(program: Path, folder: Path) -> Sequence[Array]:
    with archive.opened(program) as file:
        example, names = file.reference().examples[0], [spec.name for spec in file.linked().plan.signature.inputs]
        inputs = read_tensors(example.inputs, file.read)
        np.savez(folder / engines.INPUTS, **dict(zip(names, inputs, strict=True)))
        np.savez(folder / engines.OUTPUTS, *read_tensors(example.outputs, file.read))
    return inputs


def _own_file(model: Model) -> list[Path]:
    source, _ = registry.fetch(model.source)
    return [Path(source.location)] if source.kind is Kind.ONNX else []


def _iree(onnx: Path, folder: Path, found: Field, *, afresh: bool) -> Iterator[Entrant]:
    """Its compile time is that of the import and of the quicker setting."""
    modules = {setting: folder / f"{setting}.vmfb" for setting in _IREE_SETTINGS}
    if afresh or not any(path.exists() for path in modules.values()):
        with tempfile.TemporaryDirectory() as scratch:
            text, times = Path(scratch) / "model.mlir", []
            try:
                imported = _seconds(_tool("iree-import-onnx"), onnx, "-o", text)
                for setting, flags in _IREE_SETTINGS.items():
                    times.append(
                        imported + _seconds(_tool("iree-compile"), text, *_IREE, *flags, "-o", modules[setting])
                    )
            except subprocess.CalledProcessError as error:
                found.failures["IREE"] = next(
                    (line for line in error.stderr.splitlines() if "rror" in line), str(error)
                )
            if times and afresh:
                found.compile_seconds["IREE"] = min(times)
    yield from (Entrant("IREE", setting, str(path)) for setting, path in modules.items() if path.exists())


def _dawn_seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as store:
        return _seconds(sys.executable, "-m", "dawn_dist", "compile", *arguments, "--to=link", f"--store={store}")


def _tool(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def _seconds(*command: str | Path) -> float:
    begun = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, text=True)
    return time.perf_counter() - begun
