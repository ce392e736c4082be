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


def written_through(x):
    whole = x.flatten(1).repeat(1, 3)
    return whole, whole[:, :2].contiguous().relu_()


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
    "a path that differs only for zeros": (
        lambda x: x / (x.norm(dim=1, keepdim=True) + (0 if x.shape[0] == 1 else 1e-12)),
        lambda a, b, c: a == 1,
    ),
    "a write on the other path": (lambda x: x.add_(1) - 1 if x.shape[0] == 1 else x * 1, lambda a, b, c: a == 1),
    "a write to what is a view at one row": (written_through, lambda a, b, c: a == 1),
    "a mask that one token does not need": (causal, lambda a, b, c: False),
    "a division by a size": (lambda x: x * (1 / (x.shape[1] - 1)), lambda a, b, c: b == 1),
    "a pad that wraps twice": (lambda x: F.pad(x, (2, 2), mode="circular"), lambda a, b, c: c == 1),
    "a window": (lambda x: x.unfold(1, 2, 2), lambda a, b, c: b == 1),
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


def test_a_computed_size_of_one_is_no_branch():
    module = Function(lambda x: (x[1:] - x[:-1], F.conv1d(x.t()[None], torch.ones(2, 4, 2), stride=2).relu()))
    compiled = check(module, torch.randn(9, 4), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    for n in (2, 3, 4):
        assert_matches(compiled, module, [torch.randn(n, 4)])


def test_an_example_on_which_two_paths_agree_proves_nothing():
    def pooled(x, mask):
        return x.sum(1) if x.shape[0] == 1 else (x * mask).sum(1)

    n = Dim("n")
    compiled = check(pooled, torch.zeros(3, 4), torch.ones(3, 4, dtype=torch.int64), dynamic_shapes=({0: n}, {0: n}))
    with pytest.raises(InputShapeError, match="n != 1"):
        compiled(torch.ones(1, 4), torch.zeros(1, 4, dtype=torch.int64))


def test_the_other_path_neither_loses_a_write_nor_makes_one_in_the_module():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            if x.shape[0] == 1:
                self.total.add_(x[0])
            return x + 1

    module = Counting()
    compiled = check(module, torch.randn(3, 4), dynamic_shapes=({0: Dim("n")},))
    assert not module.total.any()
    with pytest.raises(InputShapeError, match="n != 1"):
        compiled(torch.randn(1, 4))


def attending(spelling, window):
    def step(x, past):
        keys = torch.cat([past, x], 2)
        new, every = x.shape[2], keys.shape[2]
        lead = torch.arange(new)[:, None] + (every - new) - torch.arange(every)
        seen = (lead >= 0) & (lead < window)
        if spelling == "spelt out":
            scores = x @ keys.mT
            return (scores.masked_fill(~seen, -torch.inf) if new > 1 else scores).softmax(-1) @ keys, keys
        if past.shape[2] == 0:
            return F.scaled_dot_product_attention(x, keys, keys, is_causal=True), keys
        return F.scaled_dot_product_attention(x, keys, keys, seen if new > 1 else None), keys

    return Function(step)


@pytest.mark.parametrize("spelling", ["spelt out", "one op"])
@pytest.mark.parametrize("window", [1000, 1 << 40])
def test_one_token_may_skip_its_mask_unless_that_has_a_window(spelling, window):
    def inputs(new, past):
        return [torch.randn(1, 2, new, 8), torch.randn(1, 2, past, 8)]

    module = attending(spelling, window)
    compiled = check(module, *inputs(3, 2), dynamic_shapes=(({2: Dim("new")}, {2: Dim("past")}),))
    assert_matches(compiled, module, inputs(2, 1))
    if window == 1000:
        with pytest.raises(InputShapeError, match="new > 1"):
            compiled(*inputs(1, 1200))
    else:
        for sizes in [(1, 0), (1, 1), (1, 1200), (5, 0)]:
            assert_matches(compiled, module, inputs(*sizes))


def test_a_squeeze_of_a_size_that_depends_on_data():
    module = Function(lambda x: x[(x[:, 0] > 0).nonzero().squeeze()].sum(0))
    compiled = check(module, torch.ones(3, 4))
    with pytest.raises(InputShapeError, match="measured_0 != 1"):
        compiled(torch.eye(3, 4))


def test_padding_to_a_fixed_length():
    module = Function(lambda x: torch.cat([x, x.new_zeros(16 - x.shape[0], 4)]))
    compiled = check(module, torch.randn(5, 4), dynamic_shapes=(({0: Dim("n", max=12)},),))
    assert_matches(compiled, module, [torch.randn(1, 4)])
