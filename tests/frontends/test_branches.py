"""A model that tests a dynamic size, where export cannot see it: a call is right, or it is refused."""

import itertools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from dawn_dist.errors import StageError
from dawn_dist.runtime.errors import InputShapeError
from tests.compiling import Function, assert_matches, check, finish, imported

EVERY_AXIS = (dict.fromkeys(range(3), Dim.DYNAMIC),)


def causal(x):
    scores, length = x @ x.mT, x.shape[1]
    if length > 1:
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
    return scores.softmax(-1) @ x


def checked(x):
    torch._check(x.shape[0] != 1)
    return x + 1


def inside_a_branch(x):
    return torch.cond(x.sum() < 1e9, lambda y: y * 2 if y.shape[0] == 1 else y + 1, lambda y: y - 1, (x,))


MODELS = {
    "one size": (lambda x: x * 2 if x.shape[0] == 1 else x + 1, lambda a, b, c: a == 1),
    "two sizes and not the third": (
        lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 and x.shape[2] > 1 else x + 1,
        lambda a, b, c: a == b == 1 and c > 1,
    ),
    "a size and a bound": (
        lambda x: x * 2 if x.shape[0] < 2 and x.shape[2] > 5 else x + 1,
        lambda a, b, c: a == 1 and c > 5,
    ),
    "a whole shape": (lambda x: -x if x.shape[:2] == (1, 1) else x + 1, lambda a, b, c: a == b == 1),
    "a count": (lambda x: -x if x.numel() == 1 else x + 1, lambda a, b, c: a * b * c == 1),
    "a difference that is true": (lambda x: x + 1 if x.shape[1] - 1 else -x, lambda a, b, c: b == 1),
    "a path that differs only for large values": (
        lambda x: x.clamp(max=50) if x.shape[0] == 1 else x.clone(),
        lambda a, b, c: a == 1,
    ),
    "a mask that one token does not need": (causal, lambda a, b, c: False),
    "a squeeze": (lambda x: x.squeeze(1).sum(1), lambda a, b, c: b == 1),
    "a squeeze that changes nothing": (lambda x: x.squeeze(0).reshape(-1) * 2, lambda a, b, c: False),
    "a check of the model's": (checked, lambda a, b, c: a == 1),
    "a check of PyTorch's": (
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda a, b, c: a * c == 1,
    ),
    "inside torch.cond": (inside_a_branch, lambda a, b, c: a == 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_the_sizes_that_give_another_answer_are_refused(name):
    torch.manual_seed(0)
    function, is_refused = MODELS[name]
    compiled = check(function, torch.randn(3, 4, 5), dynamic_shapes=EVERY_AXIS)
    for sizes in itertools.product((1, 2), (1, 3), (1, 4, 7)):
        x = torch.randn(sizes)
        if is_refused(*sizes):
            with pytest.raises(InputShapeError, match="was exported for sizes with"):
                compiled(x)
        else:
            assert_matches(compiled, Function(function), [x])


def test_a_refusal_names_the_line_and_its_condition():
    function = MODELS["one size"][0]
    compiled = check(function, torch.randn(3, 4), dynamic_shapes=({0: Dim("n")},))
    with pytest.raises(InputShapeError, match=rf"test_branches.py:{function.__code__.co_firstlineno} .* n != 1"):
        compiled(torch.randn(1, 4))


def test_an_example_on_another_path_is_refused():
    with pytest.raises(StageError, match=r"treats the example's sizes apart.* n != 1"):
        imported(Function(MODELS["one size"][0]), [torch.randn(1, 4)], (({0: Dim("n")},),))


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_squeeze_of_a_computed_size(is_exported):
    module, x = Function(lambda x: F.avg_pool1d(x, 3, 1).squeeze(-1).sum(-1)), torch.randn(2, 4, 9)
    dynamic = (({2: Dim.DYNAMIC},),)
    if is_exported:
        compiled = finish(*imported(torch.export.export(module, (x,), dynamic_shapes=dynamic), [x]))
    else:
        compiled = finish(*imported(module, [x], dynamic))
    assert_matches(compiled, module, [torch.randn(2, 4, 4)])
    with pytest.raises(InputShapeError):
        compiled(torch.randn(2, 4, 3))


@pytest.mark.parametrize(("first", "is_refused"), [(lambda x: x, False), (lambda x: x + 1, True)])
def test_an_empty_cache(first, is_refused):
    def step(x, past):
        joined = torch.cat([past, x], 1)
        seen = joined if past.shape[1] > 0 else first(x)
        return seen.sum(1), joined

    compiled = check(step, torch.randn(2, 3), torch.randn(2, 4), dynamic_shapes=({1: Dim("new")}, {1: Dim("past")}))
    assert_matches(compiled, Function(step), [torch.randn(2, 1), torch.randn(2, 1)])
    for new in (1, 5):
        inputs = [torch.randn(2, new), torch.randn(2, 0)]
        if is_refused:
            with pytest.raises(InputShapeError, match="past > 0"):
                compiled(*inputs)
        else:
            assert_matches(compiled, Function(step), inputs)
