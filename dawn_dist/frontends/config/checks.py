"""What the readers of a zoo file's parts share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from dawn_dist.errors import UsageError

Keys: TypeAlias = tuple[str | int, ...]
"""The way to a value through a file's tables and lists."""


class MistakeError(UsageError):
    """Bad input, with the keys that lead to it."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys: Keys = keys


def expect(value: object, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        found = "a table" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(value)
        raise UsageError(f"expected {wanted}, found {found}")
    return value


@contextmanager
def at(where: str, *keys: str | int) -> Iterator[None]:
    """Puts the place, if there is one, in front of an error's message, and `keys` in front of its own."""
    try:
        yield
    except UsageError as error:
        place = where and f"{where if where.isprintable() else repr(where)}: "
        raise MistakeError(f"{place}{error}", *keys, *keys_of(error)) from None


def under(*keys: str) -> AbstractContextManager[None]:
    return at(".".join(keys), *keys)


def keys_of(error: UsageError) -> Keys:
    return error.keys if isinstance(error, MistakeError) else ()
