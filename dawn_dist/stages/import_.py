"""`import`: a source becomes IR with its weights as arguments, and the reference that `verify` compares with."""

import ctypes
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from dawn_dist.errors import UnshippedError
from dawn_dist.frontends import registry
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.deps import lookups, mirror, reads
from dawn_dist.frontends.deps.mirror import Mirror, Shipment
from dawn_dist.frontends.deps.recorder import Recorder, prepare_recording
from dawn_dist.frontends.imported import Imported
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan import codec
from dawn_dist.plugins import loading as plugin_loading
from dawn_dist.stages.contract import Blobs, Parts, Request, plugin_texts


def preload(request: Request) -> None:
    """Loading a framework takes ten times as long as importing a small model, so each import is forked from here."""
    lookups.watch()
    registry.preload(Source.from_options(request.options))
    prepare_recording()


def run(request: Request, blobs: Blobs) -> Parts:
    """Needs a process in which no model has been loaded, and leaves it traced. These options enter no key:

    `pinned_commit` takes the place of a hub source's revision, and `refresh` has the hub asked for its commit.
    `anchor` is the stamp that the source has on the driver. Where it has another, the blob `shipment` must be given,
    and is unpacked into the folder `mirror`. `search_path` lists the user's own folders of modules there.
    """
    source, options = Source.from_options(request.options), request.options
    registry.preload(source)
    mirrored = None
    if "anchor" in options and options["anchor"] != reads.look(mirror.anchor(source)).stamp:
        if "shipment" not in options:
            raise UnshippedError
        mirrored = Mirror(options["mirror"], codec.decode(blobs.get(options["shipment"]), Shipment), blobs.get)
        source = mirrored.source(source)
    folders = [mirrored.inside(each) if mirrored else each for each in json.loads(options.get("search_path", "[]"))]
    sys.path[:] = [*folders, *(entry for entry in sys.path if entry not in folders)]
    plugins = plugin_texts(request, blobs)
    runs_code = bool(plugins) or source.kind in (Kind.PYTHON, Kind.ADDED, Kind.PT2)
    with _output_to_stderr(), lookups.ignoring_variables():
        local, commit = registry.fetch(source, options.get("pinned_commit"), refresh="refresh" in options)
    recorder = Recorder(folders if "search_path" in options else None)
    examples = [reads.settled(source.examples)] if source.examples else []
    if source.folder:
        os.chdir(source.folder)
    # A hub's commit stands for its files, which may then leave the download cache without any import going stale.
    if runs_code or source.kind is not Kind.HUB:
        refusal = recorder.trace(mirrored.placeholders if mirrored else ())
        if refusal and mirrored:
            mirrored.do_without_trace(refusal, runs_code=runs_code)
    try:
        with _output_to_stderr():
            with blamed("loading the plugins", "load-plugins"):
                plugin_loading.load(plugins)
            imported = registry.import_source(local, blobs.put)
    except Exception:
        if mirrored:
            mirrored.check(recorder.finish(None, examples))
        raise
    read = recorder.finish(commit, examples)
    if mirrored:
        mirrored.check(read)
        imported, read = dataclasses.replace(imported, ops=mirrored.ops(imported.ops)), mirrored.reads(read)
    return _store(imported, blobs) | {"reads": blobs.put(codec.encode(read))}


def import_live(model: object, example_inputs: object, dynamic_shapes: Any, blobs: Blobs) -> Parts:
    """Imports a model in the caller's process. There is no part `reads`: a live model is always imported again."""
    return _store(registry.import_live(model, example_inputs, dynamic_shapes, blobs.put), blobs)


def _store(imported: Imported, blobs: Blobs) -> Parts:
    imported.check_limits()
    return {
        "ir": blobs.put(imported.ir.encode()),
        "signature": blobs.put(codec.encode(imported.signature)),
        "ops": blobs.put(codec.encode(imported.ops)),
        "weights": blobs.put(codec.encode(imported.weights)),
        "reference": blobs.put(codec.encode(imported.reference)),
    }


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is for Dawn's results. The descriptor moves too, for native code and child processes."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)
