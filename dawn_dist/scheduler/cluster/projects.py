"""Which of the driver's files are a model's own, and so may be sent through the store."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dawn_dist.frontends.deps import reads
from dawn_dist.frontends.sources import Kind, Source

SEND = "DAWN_SEND"
"""Lists more files and folders, as `PATH` does. It is no key of a zoo file, since they are the driver's to give."""
_MARKERS = (".git", "pyproject.toml")
_HUB_TOKENS = ("token", "stored_tokens")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")
_KEY_FILE_BYTES = 16 << 10


class Project:
    """The folders of a source and of its modules, each with the repository that it is in."""

    def __init__(self, source: Source) -> None:
        location, self._runs_code = Path(source.location), bool(source.function)
        folders = [location if source.kind is Kind.CHECKPOINT or location.is_dir() else location.parent]
        if self._runs_code:
            folders += map(Path, (str(source.folder), *reads.search_path(is_remote=True)))
            folders = [folder.resolve() for folder in folders]
            folders += [above for folder in folders for above in folder.parents if _is_root(above)]
            # A home folder holds all that its owner has, whatever project is started from it.
            folders = [folder for folder in folders if not Path.home().resolve().is_relative_to(folder)]
        self._folders = folders + [_real(each) for each in os.environ.get(SEND, "").split(os.pathsep) if each]

    def refusal(self, file: Path) -> str | None:
        """Why a file must not be sent, with what to do."""
        real = file.resolve()
        # Dawn's own readers open only what the model names, and in the hub's cache each of those is a link.
        places = (real,) if self._runs_code else (real, file)
        if _is_credential(real):
            return (
                "credentials are never sent to a worker; give the nodes their own, in a variable or by its whole path"
            )
        below = [place.relative_to(each) for place in places for each in self._folders if place.is_relative_to(each)]
        if real.suffix == ".py" or any(not any(part.startswith(".") for part in path.parts) for path in below):
            return None
        where = "hidden" if below else "outside the model's project"
        return f"a file that is {where} is not sent to a worker; if the store may hold it, add {real} to {SEND}"


def _is_root(folder: Path) -> bool:
    return any(os.path.lexists(folder / marker) for marker in _MARKERS)


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(os.path.expandvars(path))))  # noqa: PTH111 - these never raise


def _is_credential(file: Path) -> bool:
    """The hub's token, a file that a variable such as `GOOGLE_APPLICATION_CREDENTIALS` names, or a private key."""
    named = (_real(value) for name, value in os.environ.items() if reads.SECRET.search(name))
    if file.name in _HUB_TOKENS or file in named:
        return True
    with suppress(OSError), file.open("rb") as stream:
        return bool(_PRIVATE_KEY.search(stream.read(_KEY_FILE_BYTES)))
    return False
