"""The `tune` stage on the simulator, with a made-up clock by which a launch is the faster the fewer blocks it has.

Beside each binary among its inputs it needs the LLVM IR, with `llvm` in the place of `binary` in the name.
"""

from math import prod
from unittest import mock

from dawn_dist.stages import tune
from dawn_dist.stages.tune import configurations, selection
from dawn_dist.stages.verify.grids import GridSimulator


class Clocked(GridSimulator):
    def __init__(self, code, chip):
        super().__init__({}, chip)
        self.code, self.blocks = code, None

    def load(self, name, binary, report):
        self._kernels[name] = self.code[binary]
        return super().load(name)

    def issue(self, node):
        if self.blocks is None:
            super().issue(node)
        else:
            self.blocks = prod(node.grid.blocks)

    def laps(self, works, lead):
        self.blocks = 0
        lead()
        (work,) = works
        work()
        return [self.blocks]


def run(request, blobs):
    inputs = request.inputs
    code = {
        blobs.get(inputs[n]): blobs.get(inputs[n.replace("binary", "llvm")]).decode() for n in inputs if "binary" in n
    }
    with (
        mock.patch.multiple(configurations, connect=lambda target: Clocked(code, target.chip), _FLUSH_BYTES=256),
        mock.patch.multiple(selection, _FIRST=(3, 3, 0), _FINAL=(9, 9, 0)),
    ):
        return tune.run(request, blobs)
