"""One compilation serves every size."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.model import OpTable
from dawn_dist.runtime.errors import InputShapeError
from tests.compiling import DEVICES, HERE, Function, assert_matches, check, imported, run_stage

BOTH = {0: Dim("batch"), 1: Dim("length")}
SIZES = [(1, 1), (1, 7), (3, 1), (2, 129), (5, 64)]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.LayerNorm(40), nn.Linear(40, 9))


def test_an_mlp_with_two_dynamic_dimensions(chip):
    model = mlp()
    compiled = check(model, torch.randn(2, 3, 8), dynamic_shapes=[BOTH], chip=chip)
    assert sum(" tiles" in report.schedule for _, report in compiled.launched) == 2
    for sizes in SIZES if chip == HERE else SIZES[-2:]:
        assert_matches(compiled, model, [torch.randn(*sizes, 8)])


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


FUNCTIONS = {
    "softmax over a dimension": lambda x: x.softmax(1) + x.mean(0),
    "product over a dimension": lambda x: x.mT @ x,
    "product as wide as a dimension": lambda x: x @ x.mT,
    "merged dimensions": lambda x: (x.transpose(0, 1).reshape(-1, 8) * 2, x.flatten(1).sum(1)),
    "concatenation": lambda x: (torch.cat([x, x[:, :1], -x], 1), torch.cat([x, -x], 1)),
    "positions": lambda x: x * torch.arange(x.shape[1])[:, None] / x.shape[0],
    "attention": lambda x: F.scaled_dot_product_attention(heads(x), heads(-x), heads(x), is_causal=True),
    "convolution": lambda x: F.conv1d(x.mT, torch.arange(120.0).reshape(5, 8, 3) / 99, padding=1),
    "deviation": lambda x: (x.flatten(1).std(1), F.adaptive_avg_pool1d(x.mT, 1)),
    "the general path": lambda x: (x.cumsum(1), x.argmax(1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_class_of_kernel(name, device):
    torch.manual_seed(0)
    compiled = check(
        FUNCTIONS[name], torch.randn(3, 5, 8), chip=device, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    )
    for sizes in [*SIZES, (2, 300)]:
        assert_matches(compiled, Function(FUNCTIONS[name]), [torch.randn(*sizes, 8)])


@pytest.mark.parametrize("device", DEVICES)
def test_a_product_that_is_left_with_no_terms(device):
    def function(x):
        return x[1:].mT @ x[1:] + 1

    compiled = check(function, torch.randn(9, 8), chip=device, dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in (1, 2):
        assert_matches(compiled, Function(function), [torch.randn(rows, 8)])


def test_pooling_that_rounds_up():
    model = nn.MaxPool2d(3, 2, ceil_mode=True)
    compiled = check(model, torch.randn(1, 2, 9, 8), dynamic_shapes=({2: Dim.DYNAMIC},))
    for height in (6, 7, 30):
        assert_matches(compiled, model, [torch.randn(1, 2, height, 8)])


@pytest.mark.parametrize("layer", [lambda: nn.GroupNorm(2, 4), lambda: nn.ConvTranspose2d(4, 4, 2, stride=2)])
def test_a_constraint_that_divides_by_a_pooled_size(layer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.MaxPool2d(2), layer())
    compiled = check(model, torch.randn(2, 4, 16, 16), dynamic_shapes=[{2: Dim.DYNAMIC}])
    with pytest.raises(InputShapeError, match=r"\b1\b"):
        compiled(torch.randn(2, 4, 1, 16))
    for height in (5, 21):
        assert_matches(compiled, model, [torch.randn(2, 4, height, 16)])


def test_a_size_that_must_be_a_multiple_says_so():
    compiled = check(lambda x: x[::2] + x[1::2], torch.randn(8), dynamic_shapes=({0: 2 * Dim("half")},))
    with pytest.raises(InputShapeError, match=r"has size 7, .*it must be a multiple of 2"):
        compiled(torch.randn(7))


def test_no_op_has_a_module_that_export_made_up():
    parts, blobs = imported(nn.Sequential(nn.GroupNorm(2, 4)), [torch.randn(2, 4, 6)], [{0: Dim.DYNAMIC}])
    assert {op.module for op in codec.decode(blobs[parts["import.ops"]], OpTable).ops} == {"", "0"}


def test_a_dimension_as_an_offset_into_a_weight():
    def marked(weight, x):
        weight = weight.clone()
        weight.narrow(0, x.shape[0], 2).fill_(7.0)
        return weight

    weight = torch.randn(20)
    compiled = check(marked, torch.randn(5), weights=[weight], dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_matches(compiled, Function(marked, [weight]), [torch.randn(9)])


def test_a_dimension_as_the_number_of_keys_that_are_weights():
    def attend(query, key, value, x):
        return (query @ key[: x.shape[0]].mT).softmax(-1) @ value[: x.shape[0]]

    weights = [torch.randn(rows, 8) for rows in (4, 20, 20)]
    compiled = check(attend, torch.randn(5), weights=weights, dynamic_shapes=({0: Dim("n", max=11)},))
    assert "attention" in [kind for kind, _ in compiled.launched]
    assert_matches(compiled, Function(attend, weights), [torch.randn(9)])


def test_a_dimension_as_the_padding_of_a_weight_that_is_packed():
    def product(weight, x, left):
        return left @ F.pad(weight, (0, 0, x.shape[0], 12 - x.shape[0]))

    weight, left = torch.randn(8, 16), torch.randn(3, 20)
    compiled = check(product, torch.randn(5), left, weights=[weight], dynamic_shapes=({0: Dim("n", max=11)}, None))
    assert_matches(compiled, Function(product, [weight]), [torch.randn(9), left])


@pytest.mark.parametrize(
    ("branches", "good", "bad"),
    [
        (lambda rows, columns: rows > columns, (4, 4), (10, 4)),
        (lambda rows, columns: columns // 16 == 3, (1, 64), (1, 50)),
        (lambda rows, columns: rows * columns == 391, (17, 24), (17, 23)),
        (lambda rows, columns: columns % 2 == 1, (2, 4), (2, 1)),
    ],
)
def test_a_call_that_would_take_another_branch_is_refused(branches, good, bad):
    def function(x):
        return x * 2 if branches(*x.shape) else x + 1

    compiled = check(function, torch.randn(3, 10), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert_matches(compiled, Function(function), [torch.randn(good)])
    with pytest.raises(ValueError, match=f"= {bad[1]}.*exported for sizes with"):
        compiled(torch.randn(bad))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x[-2:] * 2, "a slice of length 2"), (lambda x: (x.flip(0) + x)[-2], "index -2 of an axis of size n")],
)
def test_a_size_too_small_for_a_slice_or_an_index_is_refused(function, message):
    compiled = check(function, torch.randn(5, 3), dynamic_shapes=({0: Dim("n")},))
    assert_matches(compiled, Function(function), [torch.randn(2, 3)])
    with pytest.raises(ValueError, match=f"n = 1: .*{message} in aten"):
        compiled(torch.randn(1, 3))


def test_a_bound_that_is_a_fraction_is_a_refusal():
    module = Function(lambda x: (x[1:].T @ x[:-1], x[1:].sum(0), x[2:] * 2))
    with pytest.raises(StageError, match="holds only for some sizes"):
        imported(module, [torch.randn(9, 6)], (({0: Dim("n")},),))


def test_linalg_fails_where_its_shape_is_not_the_imported_one():
    parts, blobs = imported(mlp(), [torch.randn(2, 3, 8)], [BOTH])
    text = blobs[parts["import.ir"]].decode()
    assert "batch; length; 40" in text
    parts["import.ir"] = blobs.put(text.replace("batch; length; 40", "length; batch; 40", 1).encode())
    with pytest.raises(StageError, match=r"lowering gave the shape \[batch, length, 40\]") as caught:
        run_stage("linalg", parts, blobs)
    assert caught.value.op is not None
