"""Models with state, control flow, nested arguments and unusual types."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from dawn_dist.errors import StageError, UnsupportedError
from dawn_dist.plan import codec
from dawn_dist.plan.model import Reference
from dawn_dist.runtime import comparison
from dawn_dist.runtime.program import Program
from dawn_dist.stages import import_
from tests.compiling import HERE, VENDORS, Blobs, assert_matches, check, finish


def verified(module, inputs):
    blobs = Blobs()
    parts = {f"import.{name}": blob for name, blob in import_.import_live(module, inputs, None, blobs).items()}
    program = Program(finish(parts, blobs).linked, blobs.get)
    reference = codec.decode(blobs[parts["import.reference"]], Reference)
    assert comparison.check(program, reference, blobs.get).mismatch is None
    return program


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(4, 3))
        self.register_buffer("filled", torch.ones(1, dtype=torch.int64), persistent=False)

    def forward(self, x):
        self.rows.index_copy_(0, self.filled % 4, x)
        self.filled = self.filled + 1
        return self.rows.sum(0)


@pytest.mark.parametrize("exported", [False, True])
def test_a_program_keeps_the_buffers_that_its_model_changes(exported):
    module, inputs = Cache(), torch.randn(6, 1, 3)
    untouched = copy.deepcopy(module)
    program = verified(torch.export.export(module, (inputs[0],)) if exported else module, (inputs[0],))
    assert torch.equal(module.rows, untouched.rows)
    first = dict(program.state)
    for x in inputs:
        np.testing.assert_allclose(program(x.numpy()), untouched(x), atol=1e-5)
    assert program.state["filled"] == 7
    assert len(program(inputs[0].numpy(), **first)) == 3
    assert program.state["filled"] == 7


def test_state_in_bfloat16_is_kept_in_float32():
    program = verified(Cache().bfloat16(), (torch.randn(1, 3).bfloat16(),))
    assert program(np.ones((1, 3), np.float32)).dtype == program.state["rows"].dtype == np.float32


class Nested(nn.Module):
    def forward(self, batch, *, scale, total):
        total += batch["pair"][0].sum()
        return {"scaled": [batch["x"] * scale, None], "rows": len(batch["x"]), "last": batch["pair"][1][-1].item()}


def test_nested_arguments_numbers_and_changed_inputs():
    x, total = torch.arange(6.0).reshape(2, 3) / 7, torch.tensor(1.0)
    program = verified(Nested(), {"total": total, "scale": 2, "batch": {"x": x, "pair": (x, torch.arange(4))}})
    assert [spec.name for spec in program.signature.inputs] == ["batch_x", "batch_pair_0", "batch_pair_1", "total"]
    assert program.signature.outputs[-1].name == "new_total"
    _, rows, last, new_total = program(x.numpy(), x.numpy(), np.arange(4) * 2, total.numpy())
    assert (rows, last, total) == (2, 6, 1)
    assert new_total == pytest.approx(1 + x.sum())


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, count):
        def step(i, y):
            return i + 1, torch.cond(i % 2 == 0, lambda y: self.layer(y).tanh(), lambda y: y.cumsum(1) / 2, (y,))

        return torch.while_loop(lambda i, _: i < count, step, (torch.tensor(0), x))


def test_a_loop_with_a_branch_follows_its_inputs():
    module = Flow()
    shapes = ({0: torch.export.Dim("batch", min=2)}, None)
    compiled = check(module, torch.randn(3, 4), torch.tensor(3), dynamic_shapes=shapes, chip=(*VENDORS, HERE))
    for batch, count in ((2, 0), (5, 4)):
        assert_matches(compiled, module, (torch.randn(batch, 4), torch.tensor(count)))


def test_attention_in_a_branch():
    def attend(x):
        return torch.cond(x.sum() > 0, lambda x: F.scaled_dot_product_attention(x, x, x), torch.neg, (x,))

    check(attend, torch.rand(1, 2, 3, 4))


def test_integers_of_every_width():
    kinds = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    inputs = [torch.tensor([-1, 0, 3, -100]).to(kind) for kind in kinds]

    def each(x):
        return x.double(), x.long(), x * x, x * 0.5, x == 3, x.to(torch.uint16), x[1:3].float().to(x.dtype)

    check(lambda *every: [each(x) for x in every], *inputs)


def test_all_missing_ops_are_named_at_once():
    with pytest.raises(UnsupportedError) as refusal:
        check(lambda x: (x.matrix_exp().cos(), torch.special.airy_ai(x), torch.fft.irfft(x)), torch.randn(3, 3))
    assert refusal.value.missing == ("aten.linalg_matrix_exp", "aten.special_airy_ai", "aten.fft_irfft")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (F.dropout, "random numbers"),
        (torch.empty_like, "never wrote"),
        (lambda x: x.new_empty(3, dtype=torch.bfloat16), "never wrote"),
        (lambda x: x[None].unique(dim=1), "depends on data"),
        (lambda x: torch.polar(x, x).real, "complex numbers"),
    ],
)
def test_what_no_program_can_match_is_refused(function, cause):
    with pytest.raises(StageError, match=cause):
        check(function, torch.randn(3))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_input_is_refused_as_sparse(layout):
    with pytest.raises(StageError, match=r"sparse tensors are not supported.*to_dense"):
        verified(nn.Linear(3, 2), torch.eye(3).to_sparse(layout=layout))
