import gc
import os

import pytest

from dawn_dist.targets.cpu.chips import CHIPS
from tests.required_tools import HARDWARE

_VENDORS = ["cuda:sm_80", "rocm:gfx90a"]


def pytest_collection_modifyitems(items):
    """A worker takes a file at a time, so a long one that started last would leave the other cores idle."""
    items.sort(key=lambda item: item.path.parent.name not in ("zoo", "mixed", "manual", "targets"))


def pytest_collection_finish():
    """Every framework is loaded by now. A collection that walked them all would take longer than most tests."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton's bindings report whatever is still frozen at exit as a leak."""
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    """An import's warm process serves only the environment that it started in, which must not name a test."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    return (yield)


def _runnable(name):
    from tests.compiling import why_not

    if name in CHIPS and (reason := why_not(name)):
        pytest.skip(reason if name == "aarch64" else f"{HARDWARE}: {reason}")
    return name


@pytest.fixture(params=CHIPS)
def cpu(request):
    """Each CPU whose programs can run here, directly, under QEMU or in narrower instructions."""
    return _runnable(request.param)


@pytest.fixture(params=[*CHIPS, *_VENDORS])
def chip(request):
    """Those, and a simulated GPU of each vendor."""
    return _runnable(request.param)
