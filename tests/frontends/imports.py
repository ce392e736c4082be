"""Runs the import stage for tests, and reads back what it stored."""

import hashlib
import multiprocessing
import os
import textwrap
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from dawn_dist.frontends import registry
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.frontends.deps import recorder
from dawn_dist.frontends.deps.reads import Reads
from dawn_dist.plan import codec
from dawn_dist.plan.model import Reference, Signature, StoredTensor, Weights
from dawn_dist.stages import import_
from dawn_dist.stages.contract import Request


class Stored:
    """Blobs in memory, with the parts that name them."""

    def __init__(self):
        self.blobs, self.parts = {}, {}

    def put(self, data):
        digest = hashlib.sha256(data).hexdigest()
        self.blobs[digest] = bytes(data)
        return digest

    def get(self, digest):
        return self.blobs[digest]

    def part(self, name, kind):
        return codec.decode(self.get(self.parts[name]), kind)

    def array(self, tensor):
        return np.frombuffer(self.get(tensor.blob), tensor.dtype.long_name).reshape(tensor.shape).copy()

    @property
    def signature(self):
        return self.part("signature", Signature)

    @property
    def reads(self):
        return self.part("reads", Reads)

    @property
    def weights(self):
        pairs = zip(self.signature.weights, self.part("weights", Weights).blobs, strict=True)
        return {spec.name: self.array(StoredTensor(spec.dtype, spec.shape, blob)) for spec, blob in pairs}

    @property
    def examples(self):
        examples = self.part("reference", Reference).examples
        return [(list(map(self.array, each.inputs)), list(map(self.array, each.outputs))) for each in examples]


def import_live(model, example_inputs, dynamic_shapes=None):
    stored = Stored()
    stored.parts = import_.import_live(model, example_inputs, dynamic_shapes, stored)
    return stored


def import_source(argument, base=None, **options):
    (model,) = read_models([str(argument)], base=base)
    return import_in_child(model.source, **options)


def import_in_child(source, **options):
    # Loaded here, so that each child need not.
    registry.preload(source)
    return in_child(run_stage, source.to_options() | options)


def run_stage(options):
    stored = Stored()
    stored.parts = import_.run(Request({}, options=options), stored)
    return stored


def in_child(function, *arguments):
    """An import keeps its process: it loads the user's modules, and stays traced."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _as_if_started_now) as child:
        return child.submit(function, *arguments).result()


def _as_if_started_now():
    recorder._initial_environment = os.environ.copy
    recorder.prepare_recording()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path
