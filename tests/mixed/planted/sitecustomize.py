"""On a node's PYTHONPATH, gives Dawn's children there a fake H100 whose kernels compute nothing."""

import os
import sys
from pathlib import Path

if "dawn_dist.scheduler.process.child" in " ".join(sys.orig_argv):
    sys.path.append(str(Path(__file__).parents[3]))
    from tests.runtime.fake_driver import kernels, libraries

    gpu = libraries.FakeDriver(Path(os.environ["FAKE_LIBRARIES"]), "cuda:sm_90")
    gpu.machine.images = kernels.compiled(lambda *_: kernels.KERNEL_MS)
