"""Whether libraries are installed, in a version that Dawn takes, and load."""

import os
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement

from dawn_dist import extras

_IMPORT_SECONDS = 120


class Finding(NamedTuple):
    detail: str
    fix: str | None = None
    """None if nothing is wrong."""


def of_every_install() -> list[str]:
    try:
        return [text for text in metadata.requires("dawn-dist") or () if Requirement(text).marker is None]
    except metadata.PackageNotFoundError:  # A checkout that is only on the path.
        return []


def examine(requirements: Iterable[str], modules: str | None = None) -> Finding:
    """`modules` load them, and are listed as in an import statement."""
    wanted = {text: Requirement(text) for text in requirements}
    versions, faults = [], {}
    for text, requirement in wanted.items():
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            faults[text] = f"{requirement.name} is not installed"
            continue
        versions.append(f"{requirement.name} {version}")
        if not requirement.specifier.contains(version, prereleases=True):
            faults[text] = f"{requirement.name} is {version}, not {requirement.specifier}"
    if faults:
        return Finding("; ".join(faults.values()), extras.install_command(faults))
    if modules and (error := _import_error(modules)):
        return Finding(f"it does not load: {error}", extras.install_command(["--force-reinstall", *wanted]))
    return Finding(", ".join(versions))


def _import_error(modules: str) -> str | None:
    """In a child, since a broken native library can crash or hang whoever loads it."""
    command = [sys.executable, "-P", "-c", f"import {modules}"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "ORT_DISABLE_TELEMETRY": "1"}
    try:
        done = subprocess.run(command, env=variables, capture_output=True, timeout=_IMPORT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"importing {modules} took over {_IMPORT_SECONDS} s"
    if done.returncode == 0:
        return None
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line or f"importing {modules} ended with status {done.returncode}"
