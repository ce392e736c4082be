"""A seeded sample of each suite, through the scheduler. `make conformance` runs every case."""

import os
import sys
from pathlib import Path

import pytest

from conformance.__main__ import SUITES
from tests.cli.sandbox import Sandbox, namespace

ROOT = Path(__file__).parents[2]
SAMPLES = dict.fromkeys(SUITES, 12) | {"architectures": 3}


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_a_sample_fails_where_it_is_known_to_and_nowhere_else(suite, tmp_path):
    with namespace() as prefix:
        sandbox = Sandbox(prefix, tmp_path)
        sandbox.environment["PYTHONPATH"] = os.fspath(ROOT)
        done = sandbox.finish(sandbox.start(sys.executable, "-m", "conformance", suite, "--sample", SAMPLES[suite]))
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert f"{suite}: {SAMPLES[suite]} of " in done.stdout
