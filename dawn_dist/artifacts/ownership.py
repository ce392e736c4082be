"""Whether a store's top folders are all there, and are its alone.

Each may be a link or a mount point. Then its disk can be away, so that runs go unseen, or a second store can lead to
it, with runs and leases of its own. Either way, what seems unused is not. So each folder records who writes to it.
"""

# A Path raises where it may not look, and os.path does not.
# ruff: noqa: PTH112, PTH114

import os
import re
from contextlib import suppress
from pathlib import Path

from dawn_dist.artifacts.blobs import shards
from dawn_dist.artifacts.files import Files, StoreError
from dawn_dist.artifacts.runs import RUN_FILE

OWNER, GUEST = ".dawn-owner", ".dawn-guest"
"""Each holds the folder's name through one store. An empty guest stands for whoever wrote there before any owner."""
_INODE = re.compile(r"\n[0-9]+\Z")
# A writer that is killed between two of these must not leave runs/ looking as if it were away.
FOLDERS = ("runs", "blobs", "stages", "jobs")


class OwnershipError(StoreError):
    """Files that seem to be the store's, and unused, may be neither."""


class Ownership:
    def __init__(self, files: Files) -> None:
        self._files = files

    def claim(self, *, is_new: bool = False) -> None:
        """Comes before any other write. Whatever the folders of a new store hold is someone else's."""
        self.check_links()
        if self._files.local:
            with suppress(OSError):  # The first write says what is wrong.
                Path(self._files.url).mkdir(parents=True, exist_ok=True)
        for folder in FOLDERS:
            owner, own = self._read(folder, OWNER), self._name(folder)
            if owner == own or (folder == "runs" and owner is None and not is_new and self._runs_are_away()):
                continue
            if owner is not None and self._is_anothers(folder, owner):
                self._write(folder, GUEST, own)
                continue
            if owner is None and self._is_inherited(folder, is_new=is_new):
                self._write(folder, GUEST, "")
            self._write(folder, OWNER, own)

    def check(self) -> None:
        """Raises unless every run that may need a file of these folders is in sight. Writes nothing."""
        self.check_links()
        store, adopt = self._files.shown, "run `dawn fsck --adopt`"
        if self._read("runs", OWNER) is None and self._runs_are_away():
            raise OwnershipError(
                f"runs/ of {store} lacks the runs that it had, as when its disk is not mounted; if they are gone for "
                f"good, {adopt}"
            )
        for folder in FOLDERS:
            for other in self._others(folder):
                how = f"is also used as {_path_in(other)} by another store"
                how = how if other else "holds files that this store may not have written"
                raise OwnershipError(f"{folder}/ of {store} {how}; if nothing else needs them any more, {adopt}")

    def adopt(self) -> None:
        """Takes the user's word that the folders are whole and unshared, unless they are plainly shared."""
        self.check_links()
        for folder in FOLDERS:
            for other in self._others(folder):
                if self._leads_here(folder, other):
                    raise OwnershipError(
                        f"{folder}/ of {self._files.shown} is still the same folder as {_path_in(other)}"
                    )
        for folder in FOLDERS:
            self._write(folder, OWNER, self._name(folder))
            self._files.delete(f"{folder}/{GUEST}")

    def check_links(self) -> None:
        for path in (self._path(folder) for folder in FOLDERS if self._files.local):
            if os.path.islink(path) and not os.path.isdir(path):
                advice = "mount its disk, or remove the link"
                raise OwnershipError(f"{path} is a link to {Path(path).readlink()}, which is not there; {advice}")

    def _others(self, folder: str) -> list[str]:
        owner, guest = self._read(folder, OWNER), self._read(folder, GUEST)
        others = [] if guest is None or guest == self._name(folder) else [guest]
        if owner is None:
            return [*others, ""] if self._is_inherited(folder, is_new=False) else others
        return [owner, *others] if owner != self._name(folder) and self._is_anothers(folder, owner) else others

    def _is_anothers(self, folder: str, owner: str) -> bool:
        """A folder that lies in the store itself has come along when the store was moved or copied."""
        return self._is_elsewhere(folder) or self._leads_here(folder, owner)

    def _is_inherited(self, folder: str, *, is_new: bool) -> bool:
        # The owner is read again last, since it may have claimed the folder and begun to fill it meanwhile.
        return (is_new or self._is_elsewhere(folder)) and self._is_used(folder) and self._read(folder, OWNER) is None

    def _runs_are_away(self) -> bool:
        """For a runs/ without an owner, which is as it should be in a store that an earlier release made."""
        had_owner = _path_in(self._read("blobs", OWNER) or "") == self._path("blobs")
        is_bare = had_owner or (not self._is_used("runs") and self._is_used("blobs"))
        return is_bare and self._read("runs", OWNER) is None

    def _is_used(self, folder: str) -> bool:
        """Whether it has any file with a name that `gc` would take for the store's."""
        listing = self._files.listing(folder)
        return any(RUN_FILE.fullmatch(file.name) for file in listing) or bool(shards(listing, folder))

    def _is_elsewhere(self, folder: str) -> bool:
        return self._files.local and (os.path.islink(path := self._path(folder)) or os.path.ismount(path))

    def _leads_here(self, folder: str, other: str) -> bool:
        """Whether `other` is this very folder, as part of another store or under another name."""
        own, path = Path(self._path(folder)), Path(_path_in(other))
        try:
            is_same = self._files.local and path.is_absolute() and path.samefile(own)
            return is_same and not (path.name == folder and path.parent.samefile(own.parent))
        except (OSError, ValueError):
            return False

    def _path(self, folder: str) -> str:
        """A remote store has no links, and its address may hold credentials."""
        return str(Path(os.path.realpath(self._files.url), folder)) if self._files.local else folder

    def _name(self, folder: str) -> str:
        """The path and the store's inode. Two stores can have one path, on two machines or one after the other."""
        with suppress(OSError):
            if self._files.local:
                return f"{self._path(folder)}\n{Path(self._files.url).stat().st_ino}"
        return self._path(folder)

    def _read(self, folder: str, name: str) -> str | None:
        data = self._files.read(f"{folder}/{name}")
        return None if data is None else os.fsdecode(data)

    def _write(self, folder: str, name: str, user: str) -> None:
        self._files.write(f"{folder}/{name}", os.fsencode(user))


def _path_in(name: str) -> str:
    return _INODE.sub("", name)
