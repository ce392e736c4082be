"""Starts the process for an import before the command that will ask for it has loaded, which takes about as long."""

import os
from collections.abc import Sequence
from contextlib import suppress

_MODULES = ("dawn_dist.stages.import_", "dawn_dist.frontends.onnx.importer")


def start(arguments: Sequence[str]) -> None:
    """Only for one ONNX file on this machine, whose compile is short: this saves a tenth of MiniLM's.

    A wrong guess costs an idle process.
    """
    is_remote = os.environ.get("RAY_ADDRESS") or any(word.startswith("--address") for word in arguments)
    if arguments[0] != "compile" or is_remote or sum(word.endswith(".onnx") for word in arguments) != 1:
        return
    from dawn_dist.scheduler.cache import code
    from dawn_dist.scheduler.process import process_pool
    from dawn_dist.scheduler.process.isolation import ProcessEnvironment

    with suppress(OSError):
        process_pool.start_importer("onnx", code.current(), ProcessEnvironment(os.getcwd(), dict(os.environ)), _MODULES)  # noqa: PTH109
