"""Real models take long, so by default each thing is tried once, and not in every combination."""

import os

WHOLE = bool(os.environ.get("DAWN_TEST_WHOLE_ZOO"))
VENDORS = ["cuda:sm_80", "rocm:gfx90a"]


def share(models, target, dtype="f32"):
    """Each vendor takes every other model, and in half precision the rest."""
    return models if WHOLE else models[target.startswith("rocm") ^ (dtype != "f32") :: 2]
