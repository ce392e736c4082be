import math
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from dawn_dist.plan import shapes
from tests import compiling

check = partial(compiling.check, chip=compiling.DEVICES)


def heads(queries, keys, depth, width, count=3, groups=None):
    torch.manual_seed(0)
    shared = groups or count
    return (
        torch.randn(2, count, queries, depth),
        torch.randn(2, shared, keys, depth),
        torch.randn(2, shared, keys, width),
    )


def assert_one_attention(compiled):
    assert [kind for kind, _ in compiled.launched].count("attention") == 1


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (1, 67, 16, 16), (83, 531, 19, 37)], ids=str)
def test_any_size(chip, sizes):
    assert_one_attention(check(attend, *heads(*sizes), chip=chip))


@pytest.mark.parametrize(("queries", "keys"), [(301, 301), (7, 40), (40, 7)])
def test_causal(queries, keys):
    check(lambda *qkv: attend(*qkv, is_causal=True, scale=0.7), *heads(queries, keys, 8, 8))


@pytest.mark.parametrize("shape", [(2, 1, 1, 300), (13, 300), (2, 3, 13, 300), (13, 1)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_masks_are_broadcast_and_may_hide_a_whole_row(shape, kind):
    operands = heads(13, 300, 8, 8)
    mask = torch.rand(shape) > 0.3
    mask[1] = False
    mask[0, ..., :270] = False
    if kind == "additive":
        mask = torch.randn(shape).masked_fill(~mask, -math.inf)
    assert_one_attention(check(attend, *operands, mask))


def test_grouped_keys_are_not_copied():
    compiled = check(lambda *qkv: attend(*qkv, enable_gqa=True).transpose(1, 2), *heads(9, 11, 8, 8, count=6, groups=2))
    assert [kind for kind, _ in compiled.launched] == ["attention"]


def test_operands_may_be_any_view():
    check(
        lambda q, k, v: attend(q.mT, k.mT[..., ::2, :], v.flip(2)[:, :, :9]),
        *heads(8, 8, 18, 5)[:2],
        torch.randn(2, 3, 11, 5),
    )


def test_float64():
    check(attend, *(tensor.double() for tensor in heads(9, 21, 8, 5)), chip=compiling.HERE)


def test_a_nan_reaches_the_rows_that_see_it():
    query, key, value = heads(9, 21, 8, 5)
    query[0, 0, 3, 1] = key[1, 1, 4, 2] = value[1, 2, 5, 3] = math.nan
    check(attend, query, key, value)


def test_scores_far_apart():
    check(lambda *qkv: attend(*qkv, scale=40.0), *(tensor.round() for tensor in heads(9, 600, 8, 5)))


def test_heads_with_no_depth_weigh_all_keys_alike():
    check(attend, *heads(20, 3, 0, 5, count=1))


def test_heads_too_large_for_shared_memory():
    check(attend, *heads(40, 33, 150, 200, count=1))


def blocky(queries, keys):
    """A mask with hidden, open and mixed blocks, and a row that sees nothing."""
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(70)
    mask[64:, :64] = mask[130] = False
    return mask


@pytest.mark.parametrize("hiding", [None, -math.inf, torch.finfo(torch.float32).min], ids=str)
def test_a_nan_in_a_hidden_block_reaches_the_rows_that_it_does_in_pytorch(hiding):
    operands, seen = heads(150, 270, 8, 5, count=2), blocky(150, 270)
    mask = seen if hiding is None else torch.where(seen, 0.0, hiding)
    module = compiling.Function(attend)
    parts, blobs = compiling.imported(module, (*operands, mask))
    query, key, value = (tensor.clone() for tensor in operands)
    query[0, 0, 130, 1] = key[0, 1, 5, 2] = math.nan
    value[1, 0, 5, 3] = math.inf
    for chip in compiling.DEVICES:
        compiled = compiling.finish(parts, blobs, chip)
        torch.testing.assert_close(torch.tensor(compiled(*operands, mask)[0]), attend(*operands, mask))
        with sdpa_kernel(SDPBackend.MATH):
            compiling.assert_matches(compiled, module, (query, key, value, mask))


def test_layers_share_the_table_of_their_mask():
    def model(query, key, value, mask):
        return attend(attend(query, key, value, mask[None]), key, value, mask[None])

    compiled = check(model, *heads(150, 270, 8, 8, count=1), blocky(150, 270), chip=compiling.HERE)
    assert [kind for kind, _ in compiled.launched] == ["reduction", *["reduction", "attention"] * 2]
    small = check(model, *heads(131, 131, 8, 8, count=1), blocky(131, 131), chip=compiling.HERE)
    assert [kind for kind, _ in small.launched] == ["reduction", "attention", "attention"]


def test_masks_at_any_size():
    module, queries, keys = compiling.Function(attend), torch.export.Dim("queries"), torch.export.Dim("keys")
    dims = (({2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}),)
    parts, blobs = compiling.imported(module, (*heads(9, 11, 20, 5, count=1), blocky(131, 11)[:9]), dims)
    for chip in compiling.DEVICES:
        compiled = compiling.finish(parts, blobs, chip)
        for sizes in [(1, 1), (1, 200), (3, 63), (65, 65), (131, 129), (150, 270)]:
            mask = blocky(150, 270)[: sizes[0], : sizes[1]]
            query, key, value = heads(*sizes, 20, 5, count=1)
            value[1, 0, 0, 0] = math.nan
            compiling.assert_matches(compiled, module, (query, key, value, mask))


def test_a_bias_with_its_heads_innermost_is_laid_out_once():
    def model(query, key, value, bias):
        return attend(attend(query, key, value, bias.permute(2, 0, 1)), key, value, bias.permute(2, 0, 1))

    compiled = check(model, *heads(20, 30, 8, 8), torch.randn(20, 30, 3), chip=compiling.HERE)
    attentions = [launch for launch in compiled.linked.plan.call if len(launch.reads) == 4]
    assert [(launch.reads[3].strides[-1], launch.reads[3].buffer) for launch in attentions] == [
        (1, attentions[0].reads[3].buffer)
    ] * 2


@pytest.mark.parametrize("spelt", [False, True])
def test_a_mask_of_positions_and_padding_is_never_stored(spelt):
    def model(query, key, value, present):
        places = torch.arange(present.shape[1])
        seen = (places[:, None] >= places) & present[:, None, None]
        if not spelt:
            return attend(query, key, value, seen)
        return (query @ key.mT + torch.where(seen, 0.0, torch.finfo(torch.float32).min)).softmax(-1) @ value

    def inputs(length):
        return *heads(length, length, 8, 5, count=2), torch.arange(length) >= torch.tensor([[0], [length // 2]])

    module, length = compiling.Function(model), torch.export.Dim("length")
    parts, blobs = compiling.imported(module, inputs(9), (({2: length},) * 3 + ({1: length},),))
    for chip in (compiling.HERE, compiling.VENDORS[spelt]):
        compiled = compiling.finish(parts, blobs, chip)
        assert max(shapes.evaluate(each.nbytes, {"length": 10_000}) for each in compiled.linked.plan.buffers) < 2e6
        for size in (1, 70, 150):
            compiling.assert_matches(compiled, module, inputs(size))


@pytest.mark.parametrize("queries", [1, 70])
def test_a_sum_over_many_keys_is_within_a_few_roundings_on_a_cpu(queries):
    """One running sum of so many values of one sign is off by about 45 roundings."""
    query, key, value = heads(queries, 32768, 16, 16, count=1)
    inputs = query, key, value + 3
    (got,) = compiling.check(attend, *inputs)(*inputs)
    exact = attend(*(each.double() for each in inputs))
    assert ((torch.as_tensor(got) - exact) / exact).square().mean().sqrt() < 15 * 2**-24
