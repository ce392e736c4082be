"""The steps from TOSA to Linalg on tensors."""

from dawn_dist.ir.passes.steps import Step, function_passes
from dawn_dist.lowerings.linalg import steps as linalg
from dawn_dist.lowerings.linalg.missing import persisting
from dawn_dist.lowerings.tosa import broadcasts

# Upstream's pipeline, less its validation against a profile, which would refuse float64 and 64-bit integers.
STEPS = (
    *function_passes("tosa-optional-decompositions", "canonicalize", "tosa-infer-shapes", "tosa-make-broadcastable"),
    *map(persisting, function_passes("tosa-to-scf", "tosa-to-linalg-named")),
    *function_passes("canonicalize", "tosa-make-broadcastable"),
    *map(persisting, function_passes("tosa-to-linalg", "tosa-to-tensor", "tosa-to-arith{include-apply-rescale}")),
    Step("straighten-broadcasts", broadcasts.straighten),
    *linalg.STEPS,
)
