"""The `tune` stage on the fake driver, whose clock and results for each real binary the test makes up."""

import hashlib

import numpy as np
import pytest

from dawn_dist.plan import codec
from dawn_dist.plan.tuning import Candidates, Tuning
from dawn_dist.stages.contract import Request
from tests.runtime.fake_driver import kernels

ROWS, DEPTH, COLUMNS = 16, 64, 32
WEIGHT_BYTES = 4 * DEPTH * COLUMNS


class Blobs(dict):
    def put(self, data):
        self[digest := hashlib.sha256(data).hexdigest()] = bytes(data)
        return digest


@pytest.fixture
def product(gpu):
    """The inputs of `tune` for a product's default and two candidates, their blobs, and the two tiles."""
    import torch

    from dawn_dist.stages import candidates
    from tests.compiling import finish, imported

    parts, blobs = imported(torch.nn.Linear(DEPTH, COLUMNS, bias=False), [torch.randn(ROWS, DEPTH)])
    default = finish(parts, blobs, gpu[1])
    (kernel,) = (launch.kernel for launch in default.linked.plan.call)
    inputs = {
        name: default.parts[f"{name}/{kernel}"] for name in ("partition.kernel", "codegen.binary", "codegen.report")
    }
    listed = candidates.run(Request(inputs, default.linked.target, {"dims": ""}), blobs)
    tiles = codec.decode(blobs[listed["tiles"]], Candidates).tiles
    assert sorted(tiles) == ["32x32x32", "32x32x8"]
    for tile in tiles:
        made = finish(parts, blobs, gpu[1], tile=tile).parts
        inputs |= {f"candidate.{part}/{tile}": made[f"codegen.{part}/{kernel}"] for part in ("binary", "report")}
    return inputs, Blobs(blobs), tiles


def test_the_fastest_right_candidate_wins_and_each_launch_has_cold_weights(gpu, product):
    from dawn_dist.stages import tune

    inputs, blobs, (right, lazy) = product
    tile_of = {inputs[f"candidate.binary/{tile}"]: tile for tile in (right, lazy)}
    weights = []

    def launch(binary, machine, device, _blocks, arguments):
        left, packed, out = (
            machine.memory(at, 4 * high * wide, device).view(np.float32).reshape(high, wide)
            for at, (high, wide) in zip(arguments, ((ROWS, DEPTH), (COLUMNS, DEPTH), (ROWS, COLUMNS)), strict=False)
        )
        written = ROWS - (tile_of.get(binary) == lazy)
        out[:written] = (left @ packed.T)[:written]
        weights.append(arguments[1])
        return {right: 0.4, lazy: 0.1, None: 0.5}[tile_of.get(binary)]

    gpu.machine.images = kernels.compiled(launch)
    options = {"dims": "", "weights": "1", "footprint": str(12 * WEIGHT_BYTES)}
    found = codec.decode(blobs[tune.run(Request(inputs, gpu.target, options), blobs)["report"]], Tuning)
    assert (found.winner.tile, found.winner.speedup) == (right, pytest.approx(0.5 / 0.4, rel=1e-3))
    assert f"element [{ROWS - 1}, 0]" in found.trials[-1].dropped
    assert gpu.target.chip in found.hardware
    assert len(set(weights[-12:])) == len(set(weights[-18:-6])) == 12
