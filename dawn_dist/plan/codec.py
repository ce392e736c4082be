"""Frozen dataclasses to and from JSON, checked against their annotations.

The runtime reads these formats with nothing but the standard library, which is why no serialisation library
does this. Equal records give equal bytes. A reader ignores fields that it does not know.
"""

import dataclasses
import enum
import json
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from dawn_dist.errors import DawnError
from dawn_dist.plan import shapes

T = TypeVar("T")
_INTEGERS = frozenset({int})


class FormatError(DawnError, ValueError):
    """Bytes that are not the record they should be."""


def encode(record: object) -> bytes:
    return json.dumps(record, default=_plain, separators=(",", ":")).encode()


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return typing.cast(T, _reader(typing.cast(Any, kind))(json.loads(data)))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"not a valid {kind.__name__}: {error}") from None


def _plain(value: object) -> object:
    if isinstance(value, shapes.Expr):
        return str(value)
    return {name: getattr(value, name) for name in _fields(typing.cast(Any, type(value)))}


@cache
def _fields(kind: Any) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind):
        raise TypeError(f"{kind.__name__} has no JSON form")
    return tuple(field.name for field in dataclasses.fields(kind))


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {json.dumps(value)[:40]}")
    return value


@cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _union_reader(frozenset(arguments))
    if origin is tuple:
        item = _reader(arguments[0])
        if arguments[0] in (int, shapes.Size):  # Most of a plan is lists of plain integers.
            return lambda value: tuple(
                value if _INTEGERS.issuperset(map(type, _expect(value, list))) else map(item, value)
            )
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin in (dict, Mapping):
        entry = _reader(arguments[1])
        return lambda value: {name: entry(member) for name, member in _expect(value, dict).items()}
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        readers = {field.name: _reader(hints[field.name]) for field in dataclasses.fields(kind)}
        build = typing.cast(Callable[..., Any], kind)
        return lambda value: build(**{k: readers[k](v) for k, v in _expect(value, dict).items() if k in readers})
    if issubclass(kind, enum.Enum):
        return typing.cast(Callable[[Any], Any], kind)
    if kind is float:
        return lambda value: float(_expect(value, float, int))
    return lambda value: _expect(value, kind)


def _union_reader(kinds: frozenset[Any]) -> Callable[[Any], Any]:
    if types.NoneType in kinds:
        present = _union_reader(kinds - {types.NoneType})
        return lambda value: None if value is None else present(value)
    if kinds == {int, shapes.Expr}:
        return lambda value: shapes.parse(value) if isinstance(value, str) else _expect(value, int)
    (only,) = kinds
    return _reader(only)
