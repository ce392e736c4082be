import pytest

from tests.cli.conftest import network, sandbox  # noqa: F401
from tests.runtime.conftest import fake_libraries, gpu, pytest_pyfunc_call  # noqa: F401
from tests.scheduler.conftest import dawn, store  # noqa: F401


@pytest.fixture(autouse=True)
def needs_triton():
    from dawn_dist import extras

    if extras.missing("triton"):
        pytest.skip("Triton is not installed; it is the extra [triton]")
