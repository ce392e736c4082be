"""Chooses the steps for an imported module."""

from collections.abc import Sequence

from torch_mlir import ir

from dawn_dist.errors import StageError, unknown
from dawn_dist.ir.passes.steps import Step

ATTRIBUTE = "dawn.dialect"
"""On the module. Without it, the dialect is `torch`."""
NAMES = ("torch", "onnx", "stablehlo", "tosa", "linalg")


def steps_for(module: ir.Module) -> Sequence[Step]:
    """The imports are spelt out, since that is how a stage's key finds the source that it reaches."""
    stated = module.operation.attributes.get(ATTRIBUTE)
    match name := "torch" if stated is None else str(stated.value):
        case "torch":
            from dawn_dist.lowerings.torch.steps import STEPS as TORCH

            return TORCH
        case "onnx":
            from dawn_dist.lowerings.onnx.steps import STEPS as ONNX

            return ONNX
        case "stablehlo":
            from dawn_dist.lowerings.stablehlo.steps import STEPS as STABLEHLO

            return STABLEHLO
        case "tosa":
            from dawn_dist.lowerings.tosa.steps import STEPS as TOSA

            return TOSA
        case "linalg":
            from dawn_dist.lowerings.linalg.steps import STEPS as LINALG

            return LINALG
    raise StageError(f"{ATTRIBUTE}: {unknown('dialect', name, NAMES)}")
