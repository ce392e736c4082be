"""The `schedule` stage, with a pass that crashes on a cosine, hangs on a sine and eats memory on a logarithm."""

import ctypes
import time

from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import steps
from dawn_dist.stages import schedule


def wayward(module):
    text, hoard = str(module), []
    if "math.cos" in text:
        ctypes.string_at(0)
    if "math.sin" in text:
        ctypes.PyDLL(None).sleep(600)
    while "math.log" in text and len(hoard) < 100:
        hoard.append(b"x" * (16 << 20))
        time.sleep(0.01)


def run(request, blobs):
    with modules.context():
        steps.run([steps.Step("wayward", wayward)], modules.parse(blobs.get(request.inputs["partition.kernel"])))
    return schedule.run(request, blobs)
