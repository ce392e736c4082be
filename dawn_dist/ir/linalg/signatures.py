"""What a kernel reads and writes, from the signature of its function."""

from torch_mlir import ir

from dawn_dist.ir.graph.tensors import Memory
from dawn_dist.ir.linalg.writer import KernelSignature
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.mlir.attributes import read_alignments, read_layouts


def read_signature(module: ir.Module) -> KernelSignature:
    function = modules.main_function(module)
    signature = function.attributes["function_type"].value
    kinds = [kind for kind in (*signature.inputs, *signature.results) if isinstance(kind, ir.RankedTensorType)]
    reads = read_layouts(function, "arg")
    views = tuple(
        Memory(shape, str(kind.element_type), number, strides)
        for number, (kind, (shape, strides)) in enumerate(
            zip(kinds, reads + read_layouts(function, "res"), strict=True)
        )
    )
    alignments = tuple(alignment or None for alignment in read_alignments(function, 0))
    return KernelSignature(views[: len(reads)], views[len(reads) :], len(signature.inputs) - len(reads), alignments)
