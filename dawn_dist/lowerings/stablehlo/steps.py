"""The steps from StableHLO to Linalg on tensors."""

from dawn_dist.ir.passes.steps import Step, function_passes, module_passes
from dawn_dist.lowerings.linalg import generics, signs
from dawn_dist.lowerings.linalg.missing import persisting
from dawn_dist.lowerings.linalg.steps import FINISHING
from dawn_dist.lowerings.stablehlo import control, rules

STEPS = (
    *map(persisting, function_passes("chlo-legalize-to-stablehlo")),
    # Each broadcast states its own condition on sizes.
    *function_passes("remove-shape-constraints"),
    *function_passes("stablehlo-legalize-deprecated-ops{fail-on-unused=false}", "canonicalize"),
    Step("unroll-counted-loops", control.unroll),
    Step("lower-control-flow", control.lower),
    Step("lower-dynamic-ops", rules.apply_to_dynamic_ops),
    Step("apply-own-rules", rules.apply),
    *map(persisting, module_passes("stablehlo-legalize-to-linalg")),
    Step("drop-signs", signs.drop),
    Step("scalarise", generics.scalarise),
    *FINISHING[1:],
)
