"""`make gpu-kit` and its thin programs, built for the CPU so that they run here."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dawn_dist.plan.model import DType
from dawn_dist.runtime import comparison
from dawn_dist.runtime.check import seeded, thin

ROOT = Path(__file__).parents[2]


def test_a_kit_is_small_and_checks_its_programs_with_its_own_runtime(tmp_path):
    (tmp_path / "zoo.toml").write_text(f'[models.product]\nsource = "{ROOT}/examples/products.py:feed_forward"\n')
    options = "zoo.toml", "--output", "kit", "--store", "store", "--target", "cpu", "--target", "rocm:gfx942"
    subprocess.run([sys.executable, ROOT / "benchmarks/gpu_kit.py", *options], cwd=tmp_path, check=True)
    assert [path.stat().st_size < 200_000 for path in tmp_path.glob("kit/programs/*/product.thin")] == [True] * 2
    script = "import runpy, sys; sys.modules.update(msgspec=None, torch=None); runpy.run_path('kit', None, '__main__')"
    marker = tmp_path / "kit/dawn_dist/__init__.py"
    marker.write_text(marker.read_text() + "print('the copy in the kit')\n")
    printed = subprocess.check_output([sys.executable, "-c", script, "--seconds", "0"], cwd=tmp_path, text=True)
    assert printed.startswith("the copy in the kit")
    assert printed.endswith("1 of 1 verified\n")


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.0])
def test_one_wrong_element_among_millions_changes_the_checksum(wrong):
    right = seeded.operand("output", (2048, 2048))
    assert comparison.compare(thin.checksum(right * (1 + right * 1e-5)), thin.checksum(right)).mismatch is None
    for place in ((0, 0), (1000, 77), (-1, -1)):
        got = right.copy()
        got[place] += wrong
        assert comparison.compare(thin.checksum(got), thin.checksum(right), 1e-3).mismatch


def test_infinities_hide_no_finite_element_from_the_checksum():
    right = np.where(np.tri(512, dtype=bool), seeded.operand("output", (512, 512)), -np.inf)
    assert comparison.compare(thin.checksum(right.copy()), thin.checksum(right)).mismatch is None
    for wrong in (np.where(np.isfinite(right), 0, right), np.where(np.isfinite(right), right, -right)):
        assert comparison.compare(thin.checksum(wrong), thin.checksum(right)).mismatch


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_seeded_values_round_as_pytorch_s_do(dtype):
    values = seeded.weight("w", (300, 700))
    rounded = torch.from_numpy(values).to(getattr(torch, dtype.long_name))
    assert seeded.as_bytes(values, dtype) == rounded.view(torch.int16).numpy().tobytes()
