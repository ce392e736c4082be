import subprocess
import sys

import pytest

from tests.runtime.conftest import fake_libraries, gpu, pytest_pyfunc_call  # noqa: F401


@pytest.fixture(scope="module")
def dawn(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")

    def run(*arguments, statuses=(0,)):
        command = [sys.executable, "-m", "dawn_dist", *map(str, arguments), "--store", store]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode in statuses, done.stdout + done.stderr
        return done.stdout

    return run
