"""The `tune` stage with a made-up clock, by which a tile is the faster the fewer rows it has."""

from unittest import mock

from dawn_dist.stages import tune
from dawn_dist.stages.tune.harness import Harness


def _turns(_rig, kernels, *_):
    while True:
        yield {name: int(kernel.report.schedule.partition("x")[0]) for name, kernel in kernels.items()}


def run(request, blobs):
    with mock.patch.object(Harness, "turns", _turns):
        return tune.run(request, blobs)
