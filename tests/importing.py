"""Takes a JAX function or a file of MLIR through the stages in this process, and holds it to its reference."""

from dawn_dist.frontends.mlir import importer
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan import codec
from dawn_dist.plan.model import OpTable, Reference, Signature
from dawn_dist.runtime import comparison
from dawn_dist.runtime.reference import read_tensors
from dawn_dist.stages import import_
from tests.compiling import HERE, Blobs, finish


class Model:
    def __init__(self, made, blobs):
        self.parts, self.blobs = {f"import.{part}": digest for part, digest in made.items()}, blobs
        self.ir = blobs[made["ir"]].decode()
        self.signature = codec.decode(blobs[made["signature"]], Signature)
        self.ops = codec.decode(blobs[made["ops"]], OpTable).ops
        self.reference = codec.decode(blobs[made["reference"]], Reference)

    @property
    def example(self):
        example = self.reference.examples[0]
        return read_tensors(example.inputs, self.blobs.get), read_tensors(example.outputs, self.blobs.get)

    def verify(self, chip=HERE):
        compiled = finish(self.parts, self.blobs, chip)

        def program(*inputs):
            return tuple(compiled(*inputs))

        program.signature = self.signature
        mismatch = comparison.check(program, self.reference, self.blobs.get).mismatch
        assert mismatch is None, mismatch
        return compiled


def from_jax(function, example_inputs, dynamic_shapes=None):
    blobs = Blobs()
    return Model(import_.import_live(function, example_inputs, dynamic_shapes, blobs), blobs)


def from_file(path, **options):
    blobs = Blobs()
    return Model(
        import_._store(importer.import_source(Source(Kind.MLIR, str(path), **options), blobs.put), blobs), blobs
    )
