import pytest

from tests.cli.conftest import network, sandbox  # noqa: F401
from tests.cli.sandbox import Sandbox
from tests.mixed import zoo
from tests.runtime.conftest import fake_libraries  # noqa: F401


@pytest.fixture(scope="session")
def undisturbed(network, tmp_path_factory):  # noqa: F811
    """The IR and binaries of the zoo, from a run on a private Ray that nothing happens to."""
    calm = Sandbox(network, tmp_path_factory.mktemp("calm"))
    zoo.write(calm.folder)
    calm.json("compile", "zoo.toml")
    return zoo.made(calm)
