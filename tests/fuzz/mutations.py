"""Ways to spoil a good input a little, which reach further into a parser than random bytes do."""

import copy
import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    derandomize=True,
    max_examples=int(os.environ.get("DAWN_FUZZ_EXAMPLES", 100)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

_AWKWARD = ["", " ", "\0", "\n", "..", "../..", "/", "~", "~1", "²", "٣", "é", "a" * 300, "9" * 5000, "n", "n // 0"]
texts = st.sampled_from(_AWKWARD) | st.text(max_size=6)
raw_texts = texts | st.just("\udcff")
"""As a command line or JSON can hold."""
numbers = st.integers(-2, 4) | st.sampled_from([1 << 31, 1 << 63, -(1 << 63), 10**400]) | st.floats()


def values(leaves):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2), max_leaves=3
    )


@st.composite
def retyped(draw, text, insertions=raw_texts):
    """`text` with a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        put = draw(insertions | st.sampled_from(text or " "))
        text = text[:start] + put + text[start + draw(st.integers(0, 3)) :]
    return text


def _places(tree, field=""):
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        inner = f"{field}.{key}" if isinstance(tree, dict) else f"{field}[]"
        yield inner, tree, key
        yield from _places(tree[key], inner)


@st.composite
def spoilt(draw, tree, strings=texts):
    """A copy of nested dicts and lists, with one member gone or replaced: mostly by a value of the same type."""
    places = list(_places(tree := copy.deepcopy(tree)))
    # By field first, or the members of long lists would crowd out the rest.
    field = draw(st.sampled_from(sorted({field for field, _, _ in places})))
    owner, key = draw(st.sampled_from([place[1:] for place in places if place[0] == field]))
    old = owner[key]
    alike = retyped(old, strings) | strings if isinstance(old, str) else numbers
    if isinstance(old, list | dict):
        alike = st.just(type(old)()) | st.just(old + old if isinstance(old, list) else dict(reversed(old.items())))
    moved = st.sampled_from([place[name] for _, place, name in places]).map(copy.deepcopy)
    if draw(st.integers(0, 7)) == 7:
        del owner[key]
    else:
        owner[key] = draw([alike, alike, moved, values(numbers | strings | st.booleans())][draw(st.integers(0, 3))])
    return tree
