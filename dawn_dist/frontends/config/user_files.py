"""Finds and reads the files that users name, and says so when one is not there."""

import codecs
import difflib
import os
import re
import unicodedata
from pathlib import Path

from dawn_dist.errors import UsageError
from dawn_dist.plan import limits

_LONGEST_NAME, _LONGEST_PATH = 255, 4000
"""Bytes. Linux refuses more, and a few files are looked for below a path."""


def locate(text: str, base: Path) -> Path:
    try:
        path = base / Path(text).expanduser()
        # The store's records are UTF-8, so a name in another encoding ends here too.
        if len(written := str(path).encode()) > _LONGEST_PATH or max(map(len, written.split(b"/"))) > _LONGEST_NAME:
            raise ValueError("it is too long")
        return as_stored(path).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"{text[:200]!r} is not a usable path: {error}") from None


def read_file(path: Path, limit: int = limits.IR_BYTES) -> bytes:
    """A pipe or a device has no size to ask for, so it is read up to the limit."""
    try:
        with path.open("rb") as file:
            stated = os.fstat(file.fileno()).st_size
            data = b"" if stated > limit else file.read(stated or limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(missing("file", path)) from None
    except OSError as error:
        raise UsageError(f"cannot read {shown(path)!r}: {error.strerror}") from None
    if excess := limits.size_excess(max(stated, len(data)), limit):
        raise UsageError(f"{shown(path)!r} {excess}")
    return data


def decode(data: bytes, advice: str) -> str:
    """Text as editors save it: with or without a byte-order mark, and with any line ends."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(f"line {line} is not UTF-8 text; {advice}") from None


def missing(what: str, path: Path) -> str:
    # In TOML's double quotes, the backslash of "nets\resnet.onnx" is gone, and a control character is there instead.
    if re.search(r"[\\\x08-\r]", shown(path)):
        return f"no such {what} {shown(path)!r}; write paths with /"
    nearest = _nearest(path)
    return f"no such {what} {shown(path)!r}" + (f"; did you mean {shown(nearest)!r}?" if nearest else "")


def shown(path: Path) -> str:
    """`path` as short as it can be for someone in the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def as_stored(path: Path) -> Path:
    """An accent is part of its letter or follows it, as editors and file systems please, and both look the same."""
    if str(path).isascii():
        return path
    found = Path()
    for part in path.parts:
        spellings = (found / part, *(found / unicodedata.normalize(form, part) for form in ("NFC", "NFD")))
        found = next(filter(os.path.lexists, spellings), found / part)
    return found


def _nearest(path: Path) -> Path | None:
    """The existing path that is spelt most like `path`, mended part by part."""
    found = Path(path.anchor)
    for part in path.parts[1:]:
        try:
            names = {child.name.lower(): child.name for child in sorted(found.iterdir())}
        except OSError:
            return None
        if (found / part).exists():
            found /= part
        elif close := difflib.get_close_matches(part.lower(), names, n=1, cutoff=0.55):
            found /= names[close[0]]
        else:
            return None
    return found if found != path else None
