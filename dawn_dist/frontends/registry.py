"""From a source, or a live model, to the front end that imports it. Each one's libraries load only when it is used."""

import dataclasses
import importlib
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np

from dawn_dist import extras
from dawn_dist.errors import StageError
from dawn_dist.frontends import building, examples, formats
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Imported, Put
from dawn_dist.frontends.sources import Kind, Source


def preload(source: Source) -> None:
    """Does what is the same for every source of that framework."""
    if source.framework == "onnx":
        extras.require("onnx")
        if source.kind is Kind.HUB:
            extras.require("hub")
        from dawn_dist.frontends.onnx import importer as onnx_importer

        onnx_importer.preload()
    elif source.framework == "mlir":
        from dawn_dist.frontends.mlir import importer as mlir_importer

        mlir_importer.preload()
    elif source.framework == "triton":
        extras.require("triton")
        importlib.import_module("dawn_dist.frontends.triton.files")
    elif source.framework == "jax":
        extras.require("jax")
        importlib.import_module("dawn_dist.frontends.jax.importer")
    else:
        extras.require("hf" if source.framework == "transformers" else "torch")
        if source.framework == "transformers":
            importlib.import_module("transformers.modeling_utils")
        from dawn_dist.frontends.pytorch import importer  # noqa: F401
        from dawn_dist.frontends.pytorch.rewrites import decompositions

        importlib.import_module("torch.export._trace")
        decompositions.prepare()


def fetch(source: Source, pinned_commit: str | None = None, *, refresh: bool = False) -> tuple[Source, str | None]:
    """The same source on this machine, and its commit if it is from the hub. With `refresh`, the hub must answer."""
    commit = None
    if source.kind is Kind.HUB:
        from dawn_dist.frontends.hub import download

        with blamed(f"loading {source}", "load"):
            revision = download.head(source.location, source.revision, source.file) if refresh else source.revision
            found = download.download(source.location, pinned_commit or revision, source.file)
        kind, commit = Kind.ONNX if source.file else Kind.CHECKPOINT, found.commit
        source = dataclasses.replace(source, kind=kind, location=str(found.folder / (source.file or "")), file=None)
    return source, commit


def import_source(source: Source, put: Put) -> Imported:
    """Takes what `fetch` gave. The process is seeded first, so a source gives the same model every time."""
    _seed()
    if source.kind in (Kind.ONNX, Kind.MLIR, Kind.PT2, Kind.TRITON):
        formats.check(Path(source.location))
        if source.dtype:
            raise StageError(
                f"only PyTorch modules and checkpoints can be converted to {source.dtype}; set its dtype to f32"
            )
    if source.kind is Kind.ONNX:
        from dawn_dist.frontends.onnx import importer as onnx_importer

        return onnx_importer.import_source(source, put)
    if source.kind is Kind.MLIR:
        from dawn_dist.frontends.mlir import importer as mlir_importer

        return mlir_importer.import_source(source, put)
    if source.kind is Kind.TRITON:
        from dawn_dist.frontends.triton import files

        return files.import_source(source, put)
    if source.kind is Kind.PT2:
        from dawn_dist.frontends.pytorch import archives

        return archives.import_source(source, put)
    built = None if source.kind is Kind.CHECKPOINT else building.build(source)
    model, *given = built if isinstance(built, tuple | list) and built else [built]
    if _is_jax(model):
        from dawn_dist.frontends.jax import importer as jax_importer

        if source.dtype:
            raise StageError("a JAX function is compiled with the types of its example inputs")
        listed = examples.read(source) or {spec.name: examples.generate(spec) for spec in source.inputs}
        example_inputs, dynamic_shapes = (*given, None, None)[:2]
        arrays = tuple(listed.values()) if "arr_0" in listed else listed
        return jax_importer.import_live(model, arrays or example_inputs, dynamic_shapes, put, source)
    from dawn_dist.frontends.pytorch import importer, loading

    return importer.import_loaded(loading.load_built(source, built), source, put)


def import_live(model: object, example_inputs: object, dynamic_shapes: Any, put: Put) -> Imported:
    if _is_jax(model):
        from dawn_dist.frontends.jax import importer as jax_importer

        return jax_importer.import_live(model, example_inputs, dynamic_shapes, put)
    extras.require("torch")
    from dawn_dist.frontends.pytorch import importer

    return importer.import_live(model, example_inputs, dynamic_shapes, put)


def _is_jax(model: object) -> bool:
    return type(model).__module__.startswith("jax") and hasattr(model, "lower")


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
        # How a sum is split among threads changes its last bits, and with them the reference's digest.
        torch.set_num_threads(1)
