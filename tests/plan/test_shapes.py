"""Shape expressions against Python's own integers."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dawn_dist.plan import shapes
from dawn_dist.plan.shapes import symbol
from dawn_dist.symbolic import indexing

quickly = settings(derandomize=True, max_examples=300, deadline=None, database=None)

LOOPS = {"%i": 12, "%j": symbol("n"), "%k": 5}
COMBINERS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (shapes.minimum, min),
    "max": (shapes.maximum, max),
}


def trees(names):
    divisors = st.integers(1, 12) | st.sampled_from(["n", "m", ("*", "n", 4)])
    return st.recursive(
        st.integers(-6, 12) | st.sampled_from(names),
        lambda inner: (
            st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
            | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
        ),
        max_leaves=7,
    )


def build(tree, values=None):
    """As an expression, or with `values` as a number."""
    if isinstance(tree, tuple):
        return COMBINERS[tree[0]][values is not None](build(tree[1], values), build(tree[2], values))
    return tree if isinstance(tree, int) else symbol(tree) if values is None else values[tree]


@st.composite
def points(draw):
    values = {"n": draw(st.integers(1, 9)), "m": draw(st.integers(1, 9))}
    return values | {loop: draw(st.integers(0, shapes.evaluate(extent, values) - 1)) for loop, extent in LOOPS.items()}


indices = trees(["n", "m", *LOOPS])


@quickly
@given(indices, points())
def test_an_expression_has_the_value_of_its_arithmetic(tree, values):
    assert shapes.evaluate(build(tree), values) == build(tree, values)


@quickly
@given(trees(["n", "m"]))
def test_an_expression_reads_back_as_it_was_printed(tree):
    assert shapes.parse(str(build(tree))) == build(tree)


@quickly
@given(indices, points())
def test_simplifying_keeps_the_value_in_every_iteration(tree, values):
    assert shapes.evaluate(indexing.simplify(build(tree), LOOPS), values) == build(tree, values)


@quickly
@given(indices, st.integers(-20, 40), points())
def test_a_bound_that_is_proved_holds(tree, limit, values):
    assert not indexing.at_most(build(tree), limit, LOOPS) or build(tree, values) <= limit
    assert not indexing.at_most(limit, build(tree), LOOPS) or limit <= build(tree, values)


@quickly
@given(indices, points())
def test_a_stride_is_the_change_with_each_step(tree, values):
    stride = indexing.stride(build(tree), "%i")
    change = build(tree, values | {"%i": values["%i"] + 1}) - build(tree, values)
    assert stride is None or shapes.evaluate(stride, values) == change


def test_a_reshape_and_its_inverse_cancel():
    i, j, n = map(symbol, ("%i", "%j", "n"))
    assert indexing.simplify((i * n + j) // n, LOOPS) == i
    assert indexing.simplify((i * n + j) % n, LOOPS) == j
    assert indexing.in_range(i * n + j, 12 * n, LOOPS)


@pytest.mark.parametrize("text", ["", "n +", "1.5", "n ** 2", "open('x')", "1 // 0", "True"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not a shape expression"):
        shapes.parse(text)
