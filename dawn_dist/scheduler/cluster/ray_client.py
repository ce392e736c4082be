"""Ray, behind the few calls that Dawn needs of it. Only this module and `quiet_ray` import it."""

import asyncio
import logging
import os
import secrets
import socket
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import auto_init_hook, ray_constants
from ray._private.node import Node as RayNode
from ray.exceptions import RayError

from dawn_dist.artifacts.files import redact
from dawn_dist.errors import DawnError, UsageError
from dawn_dist.runtime import host
from dawn_dist.scheduler import exits
from dawn_dist.scheduler.cache.code import PACKAGE
from dawn_dist.scheduler.cluster import placement
from dawn_dist.scheduler.cluster.placement import Needs, Node
from dawn_dist.scheduler.cluster.quiet_ray import without_api_server

# Tasks pass only digests, so Ray's smallest object store is plenty.
_OBJECT_STORE_BYTES = 80 << 20
_CONNECT_SECONDS = 10
_JOIN_SECONDS, _LEAVE_SECONDS = 90, 15
_BEAT_SECONDS = 1.0
# A socket's path has at most 107 bytes.
_LONGEST_TEMPORARY = 107 - len("/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")
_NODE_ID = "ray.io/node-id"
_reapers: list[subprocess.Popen[bytes]] = []


class CallLostError(DawnError):
    """A call ended without a result."""


@dataclass(frozen=True)
class Beat:
    """A call is running on the node with this id."""

    node: str


def _in_background(function: Callable[..., Any], *arguments: object) -> Future[Any]:
    """Calls the function in a daemon thread, which cannot keep the process from ending."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


def _beating(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Ray says nothing of a task until it ends, and it never ends on a frozen node. So each gives signs of life."""
    result = _in_background(function, *arguments)
    beat = Beat(ray.get_runtime_context().get_node_id())
    yield beat
    while not wait([result], _BEAT_SECONDS).done:
        yield beat
    yield result.result()


# The driver decides what is tried again. Left to itself, Ray retries a task that ran out of memory without end.
_remote = ray.remote(max_retries=0)(_beating)


class RemoteCall:
    """Yields a `Beat` when it starts and every second, and at last its result."""

    def __init__(
        self, needs: Needs, avoided: Collection[str], function: Callable[..., Any], *arguments: object
    ) -> None:
        selector = {label: f"in({','.join(values)})" for label, values in needs.labels.items()}
        if needs.nodes:
            selector[_NODE_ID] = f"in({','.join(sorted(needs.nodes.difference(avoided)))})"
        elif avoided:
            selector[_NODE_ID] = f"!in({','.join(sorted(avoided))})"
        memory = needs.memory or None
        options = _remote.options(num_cpus=needs.cpus, num_gpus=needs.gpus, memory=memory, label_selector=selector)
        self._stream: Any = options.remote(function, *arguments)

    async def __aiter__(self) -> AsyncIterator[Any]:
        try:
            async for reference in self._stream:
                yield await reference
        except RayError as error:
            lines = str(error).strip().splitlines()
            cause = lines[-1] if isinstance(error, ray.exceptions.RayTaskError) else lines[0]
            raise CallLostError(f"{type(error).__name__.partition('(')[0]}: {cause.partition('. ')[0][:200]}") from None

    def cancel(self) -> None:
        """Kills its worker, and with that the worker's children."""
        if ray.is_initialized():
            with suppress(RayError, ValueError):
                ray.cancel(self._stream, force=True)


def start_private() -> None:
    """In this thread, since Ray's processes die with the thread that started them."""
    # Or else Ray listens on the machine's outward address, and leaves a token in the user's home folder.
    _claim(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        with _muted():
            _start_private()
    except BaseException as error:
        disconnect()
        if not isinstance(error, Exception):
            raise
        cause = " ".join(str(error).split())
        raise UsageError(
            f"cannot start Ray in {_temporary_folder()}, which RAY_TMPDIR or TMPDIR can move: {cause}"
        ) from None


async def join(address: str) -> None:
    """A head that is frozen still accepts connections, and Ray would wait for its answer for ever."""
    _claim()
    try:
        with _muted():
            joining = _in_background(_join, address)
            await asyncio.wait_for(asyncio.wrap_future(joining), _JOIN_SECONDS)
    except TimeoutError:
        raise UsageError(f"cannot connect to Ray at {redact(address)}: no answer in {_JOIN_SECONDS} s") from None
    finally:
        if not joining.done():
            exits.abruptly()
        elif joining.exception():
            disconnect()


def disconnect() -> None:
    try:
        if not wait([_in_background(ray.shutdown)], _LEAVE_SECONDS).done:
            exits.abruptly()
    finally:
        while _reapers:
            _reapers.pop().communicate()


def _claim(**variables: str) -> None:
    """The variables reach the processes that Ray starts. This one read them as it imported Ray, which the caller may
    have done long ago, so here each is also set in the place where Ray keeps it.
    """
    if ray.is_initialized():
        raise UsageError(
            "this process is connected to a Ray already; call ray.shutdown() first, or use another process"
        )
    os.environ.update(
        variables, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_AUTO_CONNECT="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"
    )
    # Or else a call that comes after `disconnect` starts a Ray with none of these settings.
    auto_init_hook.enable_auto_connect = False
    # Or else a SIGTERM prints a native stack, like a crash.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True


@contextmanager
def _muted() -> Iterator[None]:
    """Ray would replace the caller's handler of SIGTERM, and print news of the cluster among the results."""
    with mock.patch("ray._private.utils.set_sigterm_handler"), mock.patch("ray._private.worker.listen_error_messages"):
        yield


def nodes() -> list[Node]:
    """The nodes that are alive and have resources."""
    found = []
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        cpus, gpus, memory = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory"))
        if node["Alive"] and (cpus or gpus):
            labels = node.get("Labels", {})
            name = labels.get(placement.NAME) or node["NodeManagerHostname"]
            found.append(Node(node["NodeID"], name, cpus, gpus, memory, labels))
    return found


async def nodes_soon() -> list[Node]:
    try:
        found: list[Node] = await asyncio.wrap_future(_in_background(nodes))
    except RayError as error:
        raise CallLostError(str(error)) from None
    return found


def name_here() -> str:
    return str(ray.get_runtime_context().get_node_labels().get(placement.NAME) or socket.gethostname())


def _start_private() -> None:
    # If the driver is killed, Ray's agents spend a minute trying to report it. So all of Ray is in one process group,
    # whose leader kills it when the driver's end of a pipe closes.
    reaper = subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0)
    _reapers.append(reaper)
    with (
        without_api_server(),
        mock.patch.multiple(
            RayNode, start_monitor=mock.DEFAULT, start_log_monitor=mock.DEFAULT
        ),  # They only cost time.
        mock.patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, process_group=reaper.pid)),
    ):
        ray.init(
            address="local",
            num_cpus=host.threads(),
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=_temporary_folder(),
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _temporary_folder() -> str:
    """Ray keeps its sockets there, and a batch system's TMPDIR often leaves no room for their paths."""
    general = Path(os.environ.get("TMPDIR") or "/tmp").absolute()
    fits = len(os.fsencode(general)) <= _LONGEST_TEMPORARY
    return str(Path(os.environ.get("RAY_TMPDIR") or (general if fits else "/tmp"), "ray").absolute())


def _join(address: str) -> None:
    try:
        # Ray itself keeps trying an address that nothing listens on for many minutes.
        name, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdecimal():
            socket.create_connection((name.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        # The workers run the driver's copy of Dawn, so an edit to the compiler needs no new image.
        shipped = {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
        ray.init(address=address, runtime_env=shipped, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        raise UsageError(f"cannot connect to Ray at {redact(address)}: {' '.join(str(error).split())}") from None
