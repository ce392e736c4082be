"""The exported file: an uncompressed zip of a JSON manifest and blobs named by their digests."""

import errno
import hashlib
import json
import os
import secrets
import struct
import zipfile
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dawn_dist.plan import codec
from dawn_dist.plan.model import Digest, Reference
from dawn_dist.plan.program import Linked
from dawn_dist.runtime import loading
from dawn_dist.runtime.ahead import ReadAhead
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.program import Program
from dawn_dist.runtime.validation import check_version

FORMAT = "dawn-program"
MANIFEST = "manifest.json"

_HEADER = struct.Struct("<26xHH")
"""What comes before a member. It ends with the lengths of the two fields that follow it."""
_DIRECT = range(64 << 10, 1 << 30)
"""Sizes that are worth a system call of their own, and that one call can read."""
_AHEAD = 2
# What zipfile raises for bytes that are not the zip they claim to be.
_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, NotImplementedError, OSError, OverflowError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    program: Digest
    reference: Digest


class Archive:
    """An exported file, open for reading."""

    def __init__(self, members: zipfile.ZipFile, descriptor: int) -> None:
        self._members, self._descriptor = members, descriptor
        if MANIFEST not in members.namelist():
            raise LoadError(f"it is a zip file without {MANIFEST}, so not a Dawn program")
        data = self._member(MANIFEST)
        # The version is read first and alone, since a newer manifest may have other fields.
        check_version(_version(data))
        self._manifest = codec.decode(data, Manifest)

    def __contains__(self, digest: Digest) -> bool:
        return f"blobs/{digest}" in self._members.namelist()

    def linked(self) -> Linked:
        return codec.decode(self.read(self._manifest.program), Linked)

    def reference(self) -> Reference:
        return codec.decode(self.read(self._manifest.reference), Reference)

    def read(self, digest: Digest) -> bytes:
        data = self._member(f"blobs/{digest}")
        if digest_of(data) != digest:
            raise _damaged(f"blob {digest[:12]} does not match its digest")
        return data

    def _member(self, name: str) -> bytes:
        try:
            if (member := self._members.getinfo(name)).compress_type != zipfile.ZIP_STORED:
                raise zipfile.BadZipFile(f"{name} is compressed")
            if name != MANIFEST and member.file_size in _DIRECT:
                return self._read_directly(member)
            return self._members.read(name)
        except KeyError:
            raise _damaged(f"{name} is missing") from None
        except _ZIP_ERRORS as error:
            raise _damaged(str(error) or f"{name} is cut short") from None

    def _read_directly(self, member: zipfile.ZipInfo) -> bytes:
        """zipfile would take a lock, and work out a CRC that the digest makes needless."""
        header = os.pread(self._descriptor, _HEADER.size, member.header_offset)
        if len(header) < _HEADER.size:
            raise EOFError
        return os.pread(
            self._descriptor, member.file_size, member.header_offset + len(header) + sum(_HEADER.unpack(header))
        )


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """The file at `path`. Any `LoadError` while it is open names the file."""
    with expanded(path).open("rb") as file:
        try:
            with _zip(file) as members:
                yield Archive(members, file.fileno())
        except (LoadError, codec.FormatError) as error:
            raise LoadError(f"cannot load {os.fspath(path)}: {error}") from None


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: int | None = None,
    outputs_on_device: bool = False,
) -> Program:
    with opened(path) as archive:
        linked, ahead = archive.linked(), ReadAhead(archive.read, _AHEAD)
        try:
            with suppress(LookupError, LoadError):  # The program says what is wrong with such a plan.
                ahead.expect(loading.weight_order(linked))
            return Program(linked, ahead.get, threads=threads, device=device, outputs_on_device=outputs_on_device)
        finally:
            ahead.close(wait=True)


def write(
    path: str | os.PathLike[str],
    linked: Linked,
    reference: Reference,
    read: Callable[[Digest], bytes],
    left_out: Container[Digest] = (),
) -> None:
    """Writes the whole file or leaves `path` as it was. Equal programs give equal bytes."""
    records = codec.encode(linked), codec.encode(reference)
    manifest = Manifest(FORMAT, linked.version, *map(digest_of, records))
    with _replacing(expanded(path)) as file, zipfile.ZipFile(file, "w") as members:
        # A ZipInfo made from a name alone has a fixed date, where `writestr` would take today's.
        members.writestr(zipfile.ZipInfo(MANIFEST), codec.encode(manifest))
        for record in records:
            members.writestr(zipfile.ZipInfo(f"blobs/{digest_of(record)}"), record)
        for digest in dict.fromkeys((*linked.blobs(), *reference.blobs())):
            if digest not in left_out:
                members.writestr(zipfile.ZipInfo(f"blobs/{digest}"), read(digest))


def expanded(path: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, this leaves alone a name such as `~draft.dawn`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder, not a file", str(path))
    if path.exists() and not path.is_file():  # Or root's export to /dev/null would replace that.
        raise OSError(errno.EINVAL, "it is a device or a pipe, not a file", str(path))
    draft = path.absolute().parent / f".dawn-{secrets.token_hex(8)}.part"
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException as error:
        if draft.exists():
            draft.unlink()
        if isinstance(error, OSError) and error.filename == str(draft):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _zip(file: BinaryIO) -> zipfile.ZipFile:
    start = file.read(16)
    if not start.startswith(b"PK\x03\x04"):
        raise LoadError(f"it is not a Dawn program: it {f'starts with {start!r}' if start else 'is empty'}")
    try:
        return zipfile.ZipFile(file)
    except _ZIP_ERRORS:
        raise _damaged("its table of contents cannot be read, so it may be truncated") from None


def _version(manifest: bytes) -> int:
    try:
        fields = json.loads(manifest)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or not isinstance(fields.get("version"), int):
        raise LoadError(f"its {MANIFEST} is not that of a Dawn program")
    return int(fields["version"])


def digest_of(data: bytes) -> Digest:
    return hashlib.sha256(data).hexdigest()


def _damaged(detail: str) -> LoadError:
    return LoadError(f"the file is damaged ({detail}); copy or export it again")
