"""Custom attention, against eager PyTorch, at lengths that are no multiple of a block."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as attend

from dawn_dist.errors import StageError
from dawn_dist.plan import shapes
from dawn_dist.plan.launches import Space
from dawn_dist.runtime import comparison
from dawn_dist.runtime.errors import ProgramError
from tests import compiling

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

DEVICES = (compiling.HERE, *compiling.VENDORS)
check = partial(compiling.check, chip=DEVICES)
QUERIES, KEYS, HEADS = 197, 283, 2
GENERATOR = torch.Generator().manual_seed(0)
PREFIXES = torch.tensor([150, 3])
DOCUMENTS = torch.repeat_interleave(torch.arange(4), torch.tensor([70, 1, 131, 81]))
SLOPES = torch.tensor([0.5, 0.0625])
KEPT = torch.tensor([[True, False, True], [False, True, False]])
RELATIVE = torch.randn(HEADS, QUERIES + KEYS, generator=GENERATOR)
BIAS = torch.randn(QUERIES, KEYS, generator=GENERATOR)

MASKS = {
    "causal": lambda b, h, q, k: q >= k,
    "sliding-window": lambda b, h, q, k: (q >= k) & (q - k < 40),
    "prefix": lambda b, h, q, k: (k < PREFIXES[b]) | (q >= k),
    "document": lambda b, h, q, k: DOCUMENTS[q] == DOCUMENTS[k],
    "block-sparse": lambda b, h, q, k: KEPT[q // 128, k // 128],
    "rows that see nothing": lambda b, h, q, k: (q % 3 > h) & (k > 200),
}
MODIFIERS = {
    "alibi": lambda s, b, h, q, k: s + SLOPES[h] * (k - q),
    "soft-capped": lambda s, b, h, q, k: 2 * torch.tanh(s / 2),
    "tables": lambda s, b, h, q, k: s + RELATIVE[h, q - k + KEYS] * BIAS[q, k],
}


def heads(queries=QUERIES, keys=KEYS, count=HEADS, groups=HEADS, batch=2):
    torch.manual_seed(0)
    return (
        torch.randn(batch, count, queries, 8),
        torch.randn(batch, groups, keys, 8),
        torch.randn(batch, groups, keys, 5),
    )


def blocks(mask, size=128, batch=2):
    return create_block_mask(mask, batch, HEADS, QUERIES, KEYS, device="cpu", BLOCK_SIZE=size)


def assert_stores_no_scores(compiled, sizes=None):
    assert [kind for kind, _ in compiled.launched].count("attention") == 1
    made = (buffer for buffer in compiled.linked.plan.buffers if buffer.space in (Space.TEMPORARY, Space.CONSTANT))
    assert max((shapes.evaluate(buffer.nbytes, sizes or {}) for buffer in made), default=0) < QUERIES * KEYS


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    assert_stores_no_scores(check(partial(flex_attention, block_mask=blocks(MASKS[name])), *heads()))


@pytest.mark.parametrize("name", MODIFIERS)
def test_modifiers(name):
    mask = blocks(MASKS["causal"]) if name == "alibi" else None
    assert_stores_no_scores(check(partial(flex_attention, score_mod=MODIFIERS[name], block_mask=mask), *heads()))


def test_grouped_keys_and_a_captured_input():
    def model(query, key, value, gains):
        return flex_attention(query, key, value, lambda s, b, h, q, k: s * gains[b, h], enable_gqa=True, scale=0.3)

    check(model, *heads(9, 70, count=4), torch.rand(2, 4))


@pytest.mark.parametrize("size", [64, (32, 48)], ids=str)
def test_the_lists_of_a_block_mask_decide_what_is_seen(size):
    rows, columns = (size, size) if isinstance(size, int) else size
    torch.manual_seed(1)
    kept = torch.rand(1, HEADS, -(-QUERIES // rows), -(-KEYS // columns)) < 0.4
    lists = kept.sum(-1).int(), kept.int().argsort(descending=True).int()
    dense = kept.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[..., :QUERIES, :KEYS]

    def model(query, key, value, counts, indices):
        mask = BlockMask.from_kv_blocks(
            counts, indices, BLOCK_SIZE=size, seq_lengths=(QUERIES, KEYS), compute_q_blocks=False
        )
        return flex_attention(query, key, value, block_mask=mask)

    parts, blobs = compiling.imported(compiling.Function(model), (*heads(), *lists))
    expected = attend(*heads(), dense).numpy()
    assert comparison.compare(compiling.reference(parts, blobs)[0], expected).mismatch is None
    for chip in DEVICES:
        (got,) = compiling.finish(parts, blobs, chip)(*heads(), *lists)
        assert comparison.compare(got, expected).mismatch is None


def test_a_block_mask_made_in_the_model():
    def model(query, key, value, documents):
        mask = create_block_mask(lambda b, h, q, k: documents[q] == documents[k], None, None, QUERIES, KEYS, "cpu")
        return flex_attention(query, key, value, block_mask=mask)

    check(model, *heads(), DOCUMENTS, chip=compiling.HERE)


def test_a_block_mask_as_an_input():
    class Model(torch.nn.Module):
        def forward(self, query, key, value, mask):
            return flex_attention(query, key, value, block_mask=mask)

    window, causal = blocks(MASKS["sliding-window"]), blocks(MASKS["causal"])
    with pytest.raises(StageError, match="BlockMask with a mask_mod"):
        compiling.imported(Model(), (*heads(), window))
    first, second = (
        BlockMask.from_kv_blocks(m.kv_num_blocks, m.kv_indices, BLOCK_SIZE=m.BLOCK_SIZE, seq_lengths=m.seq_lengths)
        for m in (window, causal)
    )
    compiled = compiling.finish(*compiling.imported(Model(), (*heads(), first)))
    (got,) = compiled(*(x for x in torch.utils._pytree.tree_leaves((*heads(), second)) if isinstance(x, torch.Tensor)))
    seen = (
        second.to_dense().bool().repeat_interleave(second.BLOCK_SIZE[0], 2).repeat_interleave(second.BLOCK_SIZE[1], 3)
    )
    assert comparison.compare(got, attend(*heads(), seen[..., :QUERIES, :KEYS]).numpy()).mismatch is None


def test_any_length_from_one_compilation():
    def modifier(s, b, h, q, k):
        return torch.where(q >= k, s + SLOPES[h] * (k - q), -math.inf)

    module = compiling.Function(partial(flex_attention, score_mod=modifier))
    queries, keys = {2: Dim("queries")}, {2: Dim("keys")}
    parts, blobs = compiling.imported(module, heads(), ((queries, keys, keys),))
    for chip in DEVICES:
        compiled = compiling.finish(parts, blobs, chip)
        assert_stores_no_scores(compiled, {"queries": QUERIES, "keys": KEYS})
        for sizes in [(1, 1), (65, 130), (100, 7)]:
            compiling.assert_matches(compiled, module, heads(*sizes))


def test_any_batch_under_one_block_mask_after_a_static_export():
    module = compiling.Function(partial(flex_attention, block_mask=blocks(MASKS["causal"], batch=None)))
    compiling.imported(module, heads())
    compiled = compiling.finish(*compiling.imported(module, heads(), (({0: Dim("batch")},) * 3,)))
    compiling.assert_matches(compiled, module, heads(batch=3))


def test_the_logarithms_of_the_totals():
    mask, wanted = blocks(MASKS["causal"]), AuxRequest(lse=True)

    def model(*operands):
        result, extra = flex_attention(*operands, MODIFIERS["alibi"], mask, return_aux=wanted)
        return result, extra.lse

    check(model, *heads(), chip=compiling.HERE)


def test_an_index_outside_a_captured_tensor_is_an_error():
    def model(query, key, value, table, shift):
        return flex_attention(query, key, value, lambda s, b, h, q, k: s + table[q + k + shift])

    inputs = *heads(20, 20), torch.randn(39)
    compiled = check(model, *inputs, torch.tensor(0), chip=compiling.HERE)
    with pytest.raises(ProgramError, match="index"):
        compiled(*inputs, torch.tensor(1))


def test_half_precision_runs_on_matrix_units():
    module = compiling.Function(
        partial(flex_attention, score_mod=MODIFIERS["alibi"], block_mask=blocks(MASKS["causal"]))
    )
    inputs = [tensor.half() for tensor in heads()]
    parts, blobs = compiling.imported(module, inputs)
    (expected,) = compiling.reference(parts, blobs)
    for chip, unit in zip(DEVICES, ("register tiles", "mma", "mfma"), strict=True):
        compiled = compiling.finish(parts, blobs, chip)
        assert unit in next(report.schedule for kind, report in compiled.launched if kind == "attention")
        np.testing.assert_allclose(compiled(*inputs)[0], expected, atol=4e-3)


def test_torch_compile(tmp_path):
    model = partial(flex_attention, score_mod=MODIFIERS["soft-capped"], block_mask=blocks(MASKS["document"]))
    compiled = torch.compile(lambda *qkv: model(*qkv), backend="dawn", options={"store": str(tmp_path)}, fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*heads()), model(*heads()))


def test_a_model_that_compiles_its_own_attention():
    fast = torch.compile(flex_attention)
    parts, blobs = compiling.imported(
        compiling.Function(partial(fast, score_mod=MODIFIERS["soft-capped"])), heads(9, 9)
    )
    (got,) = compiling.finish(parts, blobs)(*heads(9, 9))
    assert comparison.compare(got, flex_attention(*heads(9, 9), MODIFIERS["soft-capped"]).numpy()).mismatch is None
