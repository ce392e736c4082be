"""A TOML file that a person wrote: its tables, and the line of each key for messages."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dawn_dist.errors import UsageError
from dawn_dist.frontends.config import user_files
from dawn_dist.frontends.config.checks import Keys, at, keys_of
from dawn_dist.plan import limits

_TOO_DEEP = f"tables and lists are nested more than {limits.ZOO_NESTING} deep, which is the limit"
# tomllib's time and memory grow with the square of a dotted key's parts.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{limits.ZOO_NESTING}}}""")
_LONGEST_STATEMENT = 300
"""Lines. Past one that is longer, messages give the line of the nearest table that was found before it."""
_ADVICE = (
    (r"\x00", "save the file as UTF-8"),
    (r"[“”‘’]", "use straight quotes"),
    (r'"[^"]*\\', "write paths with /"),
    (r"""^\s*\[+models\.[^"'\]]*[^-\w.\]"'][^"']*\]""", 'quote a name with spaces or accents: [models."a b"]'),
)


class TomlFile:
    def __init__(self, path: Path, name: str, limit: int = limits.ZOO_BYTES) -> None:
        """`name` is what messages call it."""
        self.name = name if name.isprintable() else repr(name)
        data = user_files.read_file(path, limit)
        with at(self.name):
            text = user_files.decode(data, "save the file as UTF-8")
        self.text = text
        self._lines = text.split("\n")
        if long_key := _LONG_KEY.search(text):
            raise self._error(text.count("\n", 0, long_key.start()) + 1, _TOO_DEEP)
        try:
            self.tables: dict[str, Any] = tomllib.loads(text)
        except RecursionError:
            raise self._error(None, _TOO_DEEP) from None
        except ValueError as error:
            raise self._invalid(str(error)) from None
        if too_deep := next((keys for keys in _all_keys(self.tables) if len(keys) > limits.ZOO_NESTING), None):
            raise self._error(self.line(too_deep), _TOO_DEEP)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the file, and the line of an error's keys, in front of its message."""
        try:
            yield
        except UsageError as error:
            raise self._error(self.line(keys_of(error)), str(error)) from None

    def line(self, keys: Keys) -> int | None:
        """The line of the first statement that has the most of `keys`."""
        most, found = 0, None
        for line, defined in self._definitions():
            if len(defined) > most and defined == keys[: len(defined)]:
                most, found = len(defined), line
            if most == len(keys):
                break
        return found

    def _definitions(self) -> Iterator[tuple[int, Keys]]:
        table: Keys = ()
        lengths: Counter[Keys] = Counter()
        for line, statement in self._statements():
            if not self._lines[line - 1].lstrip().startswith("["):
                yield from ((line, (*table, *keys)) for keys in _all_keys(statement))
                continue
            table = ()
            for key in max(_all_keys(statement), key=len):
                if isinstance(key, int):
                    lengths[table] += 1
                    key = lengths[table] - 1
                elif lengths[table]:
                    table = (*table, lengths[table] - 1)
                table = (*table, key)
                yield line, table

    def _statements(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """tomllib keeps no places. But a statement is the fewest lines that are valid by themselves."""
        start = 0
        for end in range(1, len(self._lines) + 1):
            if end - start > _LONGEST_STATEMENT:
                return
            with suppress(tomllib.TOMLDecodeError):
                yield start + 1, tomllib.loads("\n".join(self._lines[start:end]))
                start = end

    def _invalid(self, cause: str) -> UsageError:
        place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", cause)
        if place is None:
            return self._error(None, f"not valid TOML: {cause}")
        line = int(place[1] or len(self._lines))
        text = self._lines[line - 1][:100]
        advice = next((f"; {advice}" for pattern, advice in _ADVICE if re.search(pattern, text, re.ASCII)), "")
        # Quoting the line shows what an editor hides, such as a no-break space.
        quoted = f": {text!r}" if text else " at the end of the file"
        return self._error(line, f"not valid TOML: {cause[: place.start()]}{quoted}{advice}")

    def _error(self, line: int | None, message: str) -> UsageError:
        return UsageError(f"{self.name}{f':{line}' if line else ''}: {message}")


def _all_keys(value: object, keys: Keys = ()) -> Iterator[Keys]:
    """A table's or a list's come before those in it."""
    for key, member in (
        value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    ):
        yield (*keys, key)
        yield from _all_keys(member, (*keys, key))
