import copy
import dataclasses

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from dawn_dist.errors import StageError
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.frontends.pytorch import precision
from dawn_dist.frontends.pytorch.calls import ModuleCall
from dawn_dist.plan.model import DType, Reference
from tests.compiling import Function
from tests.frontends.imports import import_in_child, import_live, write
from tests.frontends.test_checkpoints import SMALL, save

HALVES = pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
TIED = """
    import torch
    from torch import nn

    def build():
        shared, tied = nn.Linear(16, 16), nn.Linear(16, 16)
        tied.weight = shared.weight
        return nn.Sequential(shared, nn.BatchNorm1d(16), nn.GELU(), shared, tied), torch.randn(4, 16)
"""


def import_as(dtype, argument):
    (model,) = read_models([str(argument)])
    return import_in_child(dataclasses.replace(model.source, dtype=dtype))


def share(got, expected):
    return ((got.double() - expected.double()).abs().max() / expected.abs().max()).item()


def types(specs):
    return [spec.dtype for spec in specs]


@HALVES
def test_a_converted_model_keeps_its_border_and_its_float32_answer(tmp_path, dtype):
    path = write(tmp_path / "tied.py", TIED)
    zoo = write(tmp_path / "zoo.toml", '[models.m]\nsource = "tied.py"\ndynamic = { input = ["batch"] }')
    plain, stored = import_as(None, zoo), import_as(dtype, zoo)
    assert set(types(stored.signature.weights)) == {dtype}
    assert (stored.signature.inputs, stored.signature.outputs) == (plain.signature.inputs, plain.signature.outputs)
    reference, exact = stored.part("reference", Reference), plain.part("reference", Reference)
    assert (reference.dtype, exact.dtype) == (dtype, DType.F32)
    assert [dataclasses.replace(example, own_errors=(), trials=()) for example in reference.examples] == list(
        exact.examples
    )

    scope = {}
    exec(path.read_text(), scope)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        half = scope["build"]()[0].eval().to(precision.torch_type(dtype))
    assert len(reference.examples) == 3
    for example, ((x,), (y,)) in zip(reference.examples, stored.examples, strict=True):
        own = share(half(torch.tensor(x).to(precision.torch_type(dtype))), torch.tensor(y))
        assert example.own_errors == pytest.approx([own], rel=0.2)


def test_a_checkpoint_is_converted_as_transformers_converts_it(tmp_path):
    model = save(tmp_path, "LlamaForCausalLM", vocab_size=50, num_key_value_heads=1, **SMALL)
    stored = import_as(DType.BF16, f"hf:{tmp_path}")
    wide = [spec.name for spec in stored.signature.weights if spec.dtype is not DType.BF16]
    assert wide == ["model.rotary_emb.inv_freq"]
    assert types(stored.signature.outputs) == [DType.F32]
    (((ids, mask), (logits,)),) = stored.examples
    inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
    expected = model(**inputs).logits.detach()
    np.testing.assert_allclose(logits, expected, atol=1e-6)
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    (example,) = stored.part("reference", Reference).examples
    assert example.own_errors == pytest.approx([share(half(**inputs).logits, expected)], rel=0.2)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(("dtype", "border"), [(DType.F16, DType.F16), (DType.BF16, DType.F32)])
def test_a_module_in_half_precision_is_held_to_float32_and_left_as_it_is(dtype, border, exported):
    half = precision.torch_type(dtype)
    module = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8)).to(half)
    x, before = torch.randn(5, 16).to(half), [(p.data_ptr(), p.dtype) for p in module.parameters()]
    stored = import_live(torch.export.export(module, (x,)) if exported else module, (x,))
    assert [(p.data_ptr(), p.dtype) for p in module.parameters()] == before
    assert types(stored.signature.inputs) == types(stored.signature.outputs) == [border]
    expected = copy.deepcopy(module).float()(x.float()).detach()
    ((_, (answer,)),) = stored.examples
    np.testing.assert_allclose(answer, expected, atol=1e-6)
    (example,) = stored.part("reference", Reference).examples
    assert example.own_errors == pytest.approx([share(module(x), expected)], rel=0.2)


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(16, 16).half()

    def forward(self, x):
        product = x.half() @ self.table
        with torch.autocast("cpu", torch.float16):
            return product.to(torch.float16) @ x.T


def test_the_float32_answer_has_none_of_the_models_own_casts():
    module, x = Casting(), torch.randn(4, 16)
    ((_, (answer,)),) = import_live(module, (x,)).examples
    np.testing.assert_allclose(answer, x @ module.table.float() @ x.T, atol=1e-4)


class Extremes(nn.Module):
    def forward(self, x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min) * 1.0, x.masked_fill(x < 0, -65504), x * 60000


def test_a_mask_and_an_overflow_of_the_models_own_are_no_error():
    (example,) = import_live(Extremes(), torch.tensor([-1.0, 0.5, 2.0]).half()).part("reference", Reference).examples
    assert example.own_errors == (0, 0, 0)


def test_a_model_that_mixes_types_once_converted_is_blamed_on_its_line(tmp_path):
    code = """
        import torch

        class Mixed(torch.nn.Module):
            def forward(self, x):
                return x @ torch.ones(4, 4)

        def build():
            return Mixed(), torch.randn(2, 4)
    """
    with pytest.raises(StageError, match=r"mixed\.py:5: .*dtype"):
        import_as(DType.F16, write(tmp_path / "mixed.py", code))


@HALVES
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(64, 512), (512, 64)]),
        (torch.matmul, [(3, 32, 256), (3, 256, 32)]),
        (nn.functional.linear, [(2, 32, 512), (64, 512), (64,)]),
        (nn.functional.conv2d, [(1, 32, 12, 12), (16, 32, 3, 3), (16,)]),
    ],
)
def test_quick_matmuls_round_as_pytorch_does(dtype, function, shapes):
    seeded = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=seeded).to(precision.torch_type(dtype)) for shape in shapes]
    (quick,) = precision.as_it_is(ModuleCall.of(Function(function), operands))
    own, exact = function(*operands), function(*(operand.float() for operand in operands))
    assert (quick != own).float().mean() < 0.01
    assert share(quick, exact) == pytest.approx(share(own, exact), rel=0.05)
