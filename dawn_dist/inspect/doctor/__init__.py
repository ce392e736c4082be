"""What this install can do, and the command that adds each thing that it cannot."""

import asyncio
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path

from msgspec import Struct

from dawn_dist import extras
from dawn_dist.artifacts.files import redact
from dawn_dist.artifacts.leases import Lease
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import DawnError, UsageError
from dawn_dist.inspect.doctor import libraries
from dawn_dist.plan.binaries import Target
from dawn_dist.plugins import packages
from dawn_dist.runtime import host
from dawn_dist.scheduler import driver, executors
from dawn_dist.scheduler.cluster import node_probe, placement
from dawn_dist.scheduler.cluster.placement import Site
from dawn_dist.scheduler.executors import Executor
from dawn_dist.scheduler.progress import Observer
from dawn_dist.targets import registry

_FRONT_ENDS = {
    "torch": "dawn_dist.frontends.pytorch.importer",
    "hf": "transformers",
    "hub": "dawn_dist.frontends.hub.download",
    "onnx": "dawn_dist.frontends.onnx.importer, onnxruntime",
    "jax": "dawn_dist.frontends.jax.importer",
    "triton": "dawn_dist.frontends.triton.files",
}
"""For each extra, the modules that load its libraries."""
_S3 = ("s3://", "s3a://")


class Check(Struct, frozen=True):
    kind: str
    name: str
    usable: bool
    detail: str
    fix: str | None = None
    """A shell command, in which the words in capitals are the user's to fill in."""
    essential: bool = False
    """No model compiles without it."""


def examine(store_url: str, address: str | None) -> list[Check]:
    targets = {name: _resolved(name) for name in registry.names()}
    compilable = {name: target for name, target in targets.items() if isinstance(target, Target)}
    with ThreadPoolExecutor(host.threads()) as threads:
        loading = threads.submit(_compiler)
        front_ends = threads.map(_front_end, [*_FRONT_ENDS, *packages.names(packages.FRONT_ENDS)])
    compiler = loading.result()
    store = examine_store(store_url)
    return [
        compiler,
        *front_ends,
        Check("front end", "mlir", compiler.usable, "part of the compiler", compiler.fix),
        *map(_target, targets, targets.values()),
        _extra("target", "edited assembly", "asm"),
        *_cluster(address, store_url if store.usable else None, compilable),
        store,
        _extra("store", "S3", "s3"),
    ]


def _compiler() -> Check:
    found = libraries.examine(libraries.of_every_install(), "dawn_dist.frontends.mlir.importer, llvmlite.binding, ray")
    detail = found.detail if found.fix else "MLIR, LLVM and Ray load"
    return Check("compiler", "dawn", not found.fix, detail, found.fix, essential=True)


def _extra(kind: str, name: str, extra: str, modules: str | None = None) -> Check:
    found = libraries.examine(extras.EXTRAS[extra].values(), modules)
    detail = f"needs the extra [{extra}]: {found.detail}" if found.fix else found.detail
    return Check(kind, name, not found.fix, detail, found.fix)


def _front_end(name: str) -> Check:
    if name in _FRONT_ENDS:
        return _extra("front end", name, name, _FRONT_ENDS[name])
    try:
        packages.load(packages.FRONT_ENDS, name)
    except DawnError as error:
        return _broken_package("front end", name, error)
    return Check("front end", name, True, "from another package")


def _resolved(name: str) -> Target | DawnError:
    try:
        return registry.resolve(name, host.architecture(), host.features())
    except DawnError as error:
        return error


def _target(name: str, target: Target | DawnError) -> Check:
    if isinstance(target, DawnError):
        return _broken_package("target", name, target)
    return Check("target", name, True, target.chip) if target.kind == "cpu" else _extra("target", name, target.kind)


def _broken_package(kind: str, name: str, error: DawnError) -> Check:
    return Check(kind, name, False, str(error), extras.install_command(["--force-reinstall", "PACKAGE"]))


def examine_store(url: str) -> Check:
    try:
        detail = _try_store(Store(url))
    except DawnError as error:
        if not url.startswith(_S3):
            fix = "export DAWN_STORE=FOLDER"
        elif extras.missing("s3"):
            fix = extras.install_command(extras.EXTRAS["s3"].values())
        else:
            fix = "export AWS_ENDPOINT_URL=URL AWS_ACCESS_KEY_ID=ID AWS_SECRET_ACCESS_KEY=KEY"
        return Check("store", redact(url), False, str(error), fix, essential=True)
    return Check("store", redact(url), True, detail, essential=True)


def _try_store(store: Store) -> str:
    """Makes no store, and leaves no file."""
    driver.check_shared(store)
    folder = Path(store.files.url)
    if store.files.local and not os.path.lexists(folder):
        parent = next(filter(os.path.lexists, folder.parents))
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise DawnError(f"it cannot be made, since {parent} is not a folder that you may write to")
        return "the first compile makes it"
    exists = store.exists()
    with Lease(store.files, "writer").announced():
        pass
    if exists:
        return "it can be read and written"
    store.files.prune("live")
    return "it can be written, and the first compile makes it"


def _cluster(address: str | None, store_url: str | None, targets: Mapping[str, Target]) -> list[Check]:
    """With the devices, since those are the cluster's if there is one."""
    executor = executors.on_cluster(address, 0, Observer())
    if executor is None:
        here = cache(_site_here)
        devices = [_device(name, target, here(target)) for name, target in targets.items()]
        return [*devices, Check("cluster", "local", True, "a private Ray starts for a run of several models")]
    name = redact(address or "")
    if store_url is None:
        return [Check("cluster", name, False, "its nodes can be examined only with a usable store", essential=True)]
    store = Store(store_url)
    try:
        with store.leases.held() as lease:
            return asyncio.run(_probe_cluster(executor, name, store, lease.name, targets))
    except DawnError as error:
        return [Check("cluster", name, False, str(error), _cluster_fix(str(error)), essential=True)]


async def _probe_cluster(
    executor: Executor, name: str, store: Store, token: str, targets: Mapping[str, Target]
) -> list[Check]:
    with closing(executor):
        # As for a run of `cpu`: a driver that lacks a GPU's tools is no reason to refuse the nodes that have them.
        await executor.open(store.files, token, ())
        machines = executor.machines()
        theirs, unresolved = dict(targets), []
        try:
            theirs["cpu"] = placement.resolve("cpu", machines)
        except UsageError as error:  # The cluster still serves every target that is named.
            theirs.pop("cpu", None)
            unresolved.append(Check("device", "cpu", False, str(error), "dawn compile SOURCE --target cpu:CHIP"))
        return [
            *unresolved,
            *[_device(each, target, await executor.site(target)) for each, target in theirs.items()],
            Check("cluster", name, True, f"nodes in use: {len(machines)}", essential=True),
            *(Check("cluster", name, False, notice, _cluster_fix(notice)) for notice in executor.notices),
        ]


def _cluster_fix(cause: str) -> str:
    if "tools are not the driver's" in cause:
        return "pip install --constraint constraints.txt '.[all]'  # in one checkout of Dawn, here and on that node"
    if "store" in cause:
        return "export DAWN_STORE=s3://BUCKET/dawn  # with the same credentials on every node"
    if cause.startswith("cannot connect"):
        return "ray start --head  # on the head; or leave out --address and RAY_ADDRESS"
    return "ray start --address HOST:PORT  # on a worker"


def _site_here(target: Target) -> Site:
    if target.kind == "cpu":
        return placement.here(target)
    device = node_probe.probe(target)
    return Site(device.hardware, reason=device.refusal)


def _device(name: str, target: Target, site: Site) -> Check:
    if site.reason is None:
        return Check("device", name, True, site.hardware or "")
    fix = f"dawn compile SOURCE --target {name} --address HOST:PORT  # a cluster that has one"
    if target.kind == "cpu":
        return Check("device", name, False, f"{site.reason}; its jobs end as compiled", fix)
    bindings = f"{target.kind}-run"
    reason, advice, _ = site.reason.partition(f"; {extras.advice(bindings)}")
    if advice:
        fix = extras.install_command(extras.EXTRAS[bindings].values())
    return Check("device", name, False, f"{reason}; its jobs end as simulated", fix)
