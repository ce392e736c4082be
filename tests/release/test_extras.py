"""`pyproject.toml`, `constraints.txt` and the messages that name an extra agree."""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from dawn_dist import extras
from dawn_dist.errors import StageError

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINNED = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)
# Its major version must be the driver's. The launcher's tests were also run with this release.
ALSO_TRIED = {"cuda-bindings": "12.9"}


def requirements(extra):
    found = set()
    for text in PROJECT["optional-dependencies"][extra]:
        wanted = Requirement(text)
        found |= set().union(*map(requirements, wanted.extras)) if wanted.name == PROJECT["name"] else {text}
    return found


def test_the_messages_name_the_requirements_of_every_extra_that_a_user_needs():
    names = PROJECT["optional-dependencies"].keys() - {"all", "bench", "conformance", "lint", "test"}
    assert {name: set(modules.values()) for name, modules in extras.EXTRAS.items()} == {
        name: requirements(name) for name in names
    }
    assert requirements("all") == set().union(*map(requirements, names - {"triton"}))


def test_the_modules_are_those_that_the_extras_install():
    assert [module for extra in extras.EXTRAS.keys() - {"triton"} for module in extras.missing(extra)] == []


@pytest.mark.parametrize("text", [*PROJECT["dependencies"], *sorted(requirements("all") | requirements("triton"))])
def test_a_range_holds_the_pinned_release_and_starts_at_one_that_was_tried(text):
    wanted = Requirement(text)
    assert PINNED[wanted.name] in wanted.specifier
    (lowest,) = (Version(each.version) for each in wanted.specifier if each.operator in (">=", "=="))
    tried = Version(ALSO_TRIED.get(wanted.name, PINNED[wanted.name]))
    assert (lowest.major, lowest.minor) == (tried.major, tried.minor)


def test_a_folder_with_a_librarys_name_is_not_the_library(tmp_path, monkeypatch):
    (tmp_path / "absent_library").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(extras.EXTRAS, "onnx", {"absent_library": "absent>=1,<2"})
    with pytest.raises(StageError, match=r"needs absent_library; install the extra \[onnx\]") as raised:
        extras.require("onnx")
    command = shlex.split(str(raised.value).partition(" with: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "absent>=1,<2"]


def test_advice_leaves_setuptools_importable():
    script = "from dawn_dist import extras; extras.advice('onnx'); import setuptools"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
