"""Dawn's own decompositions, for the ops whose upstream lowering is wrong, slow or missing."""

from dawn_dist.frontends.pytorch.rules import (  # noqa: F401
    convolutions,
    elementwise,
    indexing,
    losses,
    matrices,
    ordering,
    pooling,
    reductions,
    resizing,
    selecting,
    special,
    views,
)
from dawn_dist.frontends.pytorch.rules.table import RULES

__all__ = ["RULES"]
