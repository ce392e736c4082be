import pytest

from dawn_dist.targets.cpu.chips import CHIPS
from tests.required_tools import HARDWARE

_VENDORS = ["cuda:sm_80", "rocm:gfx90a"]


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
