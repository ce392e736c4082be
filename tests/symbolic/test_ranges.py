"""The prover and the solver against evaluation at every size in range, 0 and 1 included."""

import itertools
import operator
import random

import pytest

from dawn_dist.plan import shapes
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import symbol
from dawn_dist.symbolic import indexing, solving
from dawn_dist.symbolic.ranges import Condition, Ranges, assuming

RELATIONS = {"eq": operator.eq, "ne": operator.ne, "le": operator.le}
COMBINERS = (operator.add, operator.sub, operator.mul, shapes.minimum, shapes.maximum)
n, m = symbol("n"), symbol("m")


def expression(chance, names, depth=3):
    if depth == 0 or chance.random() < 0.25:
        return symbol(chance.choice(names)) if chance.random() < 0.7 else chance.randint(-3, 6)
    left = expression(chance, names, depth - 1)
    if chance.random() < 0.25:
        return chance.choice((operator.floordiv, operator.mod))(left, chance.choice((2, 3, 4, n + 1, 2 * n + 2)))
    return chance.choice(COMBINERS)(left, expression(chance, names, depth - 1))


def dimension(chance, name):
    least = chance.choice((0, 0, 1, 1, 3))
    return Dimension(name, least, least, chance.choice((None, least + 1, least + 4)))


def sizes_of(each, count=7):
    return range(each.minimum, each.minimum + count if each.maximum is None else each.maximum + 1)


def points(ranges):
    for sizes in itertools.product(*map(sizes_of, ranges.dimensions)):
        yield {each.name: size for each, size in zip(ranges.dimensions, sizes, strict=True)}


def cases(count):
    for chance in map(random.Random, range(count)):
        yield chance, Ranges((dimension(chance, "n"), dimension(chance, "m")))


def is_met(condition, values):
    left, right = (shapes.evaluate(side, values) for side in (condition.left, condition.right))
    return RELATIONS[condition.relation](left, right)


def test_what_is_proved_or_simplified_holds_in_every_iteration():
    proofs = 0
    for chance, ranges in cases(600):
        loops, names = {"%i": chance.choice((3, n, m + 1))}, ("n", "m", "%i", "measured_0")
        left, right = expression(chance, names), expression(chance, names, 1)
        claims = [Condition(relation, left, right) for relation in RELATIONS] + [Condition("le", right, left)]
        proved = [claim for claim in claims if ranges.proves(claim, loops)]
        proved += [Condition("le", right, left)] * ranges.at_most(right, left, loops)
        with assuming(ranges):
            proved.append(Condition("eq", left, indexing.simplify(left, loops)))
        proofs += len(proved) - 1
        for values, count in itertools.product(points(ranges), (0, 2)):
            for i in range(shapes.evaluate(loops["%i"], values)):
                at = values | {"%i": i, "measured_0": count}
                assert all(is_met(each, at) for each in proved), (ranges, loops, proved, at)
    assert proofs > 200


def test_a_solution_is_the_only_value_that_makes_a_size_zero():
    solved = 0
    for chance, ranges in cases(600):
        gap = expression(chance, "nm", 2) * chance.choice((1, 2, n, m + 1))
        for name, size in solving.solutions(gap, "nm", ranges):
            solved += 1
            assert name not in shapes.symbols(size)
            for values in points(ranges):
                is_zero = shapes.evaluate(gap, values) == 0
                assert is_zero == (values[name] == shapes.evaluate(size, values)), (ranges, gap, name, values)
    assert solved > 100


def test_inequalities_that_remove_clamps_make_a_size_zero():
    ways = 0
    for chance, ranges in cases(600):
        gap = expression(chance, "nm") - chance.choice((n, m))
        for way in solving.unclamped(gap, ranges):
            ways += 1
            allowed = (values for values in points(ranges) if all(is_met(each, values) for each in way))
            assert all(shapes.evaluate(gap, values) == 0 for values in allowed), (ranges, gap, way)
    assert ways > 30


def test_narrowing_keeps_every_size_that_meets_the_condition():
    narrowings = 0
    for chance, ranges in cases(300):
        condition = Condition(chance.choice(("le", "le", "ne")), expression(chance, "n"), expression(chance, "n", 1))
        old = ranges.dimensions[0]
        new = solving.narrowed(old, condition)
        narrowings += new != old
        meeting = {size for size in sizes_of(old, 50) if is_met(condition, {"n": size})}
        assert meeting <= set(sizes_of(new, 50)), (old, condition, new)
    assert narrowings > 30


@pytest.mark.parametrize(
    ("condition", "bounds"),
    [
        (Condition("le", 3, ((n - 1) // 2 + 1) // 2), (11, None)),
        (Condition("le", n, shapes.minimum(n, 512)), (1, 512)),
        (Condition("eq", n % 2, 0), (1, None)),
    ],
)
def test_a_condition_bounds_its_dimension(condition, bounds):
    found = solving.narrowed(Dimension("n", 20), condition)
    assert (found.minimum, found.maximum) == bounds


def test_what_follows_from_a_size_of_one_is_not_reused_where_it_may_be_zero():
    clamped = shapes.minimum(n, 1)
    assert indexing.simplify(clamped, {}) == 1
    with assuming(Ranges((Dimension("n", 4, minimum=0),))):
        assert indexing.simplify(clamped, {}) == clamped
        assert not indexing.at_most(1, n, {})
