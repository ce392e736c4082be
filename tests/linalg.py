"""Compiles a function of Linalg on tensors as any front end might leave it, with no framework behind it."""

import numpy as np
from torch_mlir import ir

from dawn_dist.ir.linalg.writer import tensor_type
from dawn_dist.ir.mlir import builder, modules
from dawn_dist.ir.mlir.attributes import DIMENSIONS, layout_attributes, sizes_attribute
from dawn_dist.ir.passes import steps
from dawn_dist.plan import codec
from dawn_dist.plan.model import Dimension, DType, OpTable, Signature, TensorSpec, Weights
from dawn_dist.plan.shapes import symbol
from dawn_dist.runtime import comparison
from tests.compiling import HERE, Blobs, finish_linalg

DTYPES = {dtype.long_name: dtype for dtype in DType}


def element(array):
    return {"bool": "i1"}.get(name := DTYPES[array.dtype.name].value, name.replace("u", "i"))


def type_of(array):
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element(array)}>"


def mapped(scalar, inputs, output):
    """A body that computes `%r` from each `%x`, `%y` and `%z` of its inputs."""
    result, kinds = type_of(output), ", ".join(map(type_of, inputs))
    arguments = ", ".join(f"%{name}: {element(array)}" for name, array in zip("xyz", inputs, strict=False))
    return f"""
      %empty = tensor.empty() : {result}
      %all = linalg.map ins({", ".join(["%a", "%b", "%c"][: len(inputs)])} : {kinds}) outs(%empty : {result})
        ({arguments}, %old: {element(output)}) {{ {scalar} linalg.yield %r : {element(output)} }}
      return %all : {result}
    """


def compiled(body, inputs, outputs, chip=HERE, dynamic=None, **options):
    """`body` is MLIR over `%a`, `%b`, ... that ends with a return, or emits ops on its arguments and gives the results.

    The arrays give the types. Every axis whose size is `dynamic` has the dimension `n`.
    """

    def specs(prefix, arrays):
        shapes = [tuple(symbol("n") if size == dynamic else size for size in array.shape) for array in arrays]
        return tuple(TensorSpec(f"{prefix}{n}", DTYPES[a.dtype.name], shapes[n]) for n, a in enumerate(arrays))

    signature = Signature((), specs("in", inputs), specs("out", outputs), (Dimension("n", dynamic),) if dynamic else ())
    with modules.context():
        takes, gives = (
            [tensor_type(spec.shape, element(array)) for spec, array in zip(*side, strict=True)]
            for side in ((signature.inputs, inputs), (signature.outputs, outputs))
        )
        arguments = ", ".join(f"%{name}: {kind}" for name, kind in zip("abcdefgh", takes, strict=False))
        head = f"func.func @main({arguments}) -> ({', '.join(map(str, gives))})"
        if isinstance(body, str):
            module = ir.Module.parse(f"{head} {{ {body} }}")
        else:
            module = ir.Module.parse(f"{head} {{ ub.unreachable }}")
            block = modules.main_function(module).regions[0].blocks[0]
            block.operations[0].erase()
            with ir.InsertionPoint(block):
                builder.create("func.return", body(*block.arguments))
            module.operation.verify()
            steps.run(steps.module_passes("canonicalize", "cse"), module)
        if dynamic:
            attributes = modules.main_function(module).attributes
            attributes["arg_attrs"] = ir.ArrayAttr.get([layout_attributes(spec.shape) for spec in signature.inputs])
            attributes[DIMENSIONS] = ir.DictAttr.get({"n": sizes_attribute([dynamic])})
        text = modules.text(module)
    blobs = Blobs()
    records = {"signature": signature, "weights": Weights(()), "ops": OpTable(())}
    parts = {f"import.{name}": blobs.put(codec.encode(record)) for name, record in records.items()}
    return finish_linalg(parts | {"linalg.ir": blobs.put(text.encode())}, blobs, chip, **options)


def check(body, inputs, outputs, chip=HERE, dynamic=None, **options):
    inputs, outputs = ([np.asarray(array) for array in arrays] for arrays in (inputs, outputs))
    program = compiled(body, inputs, outputs, chip, dynamic, **options)
    for number, (got, wanted) in enumerate(zip(program(*inputs), outputs, strict=True)):
        assert (mismatch := comparison.compare(got, wanted).mismatch) is None, f"output {number}: {mismatch}"
    return program
