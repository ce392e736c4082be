from tests.cli.conftest import network, sandbox  # noqa: F401
