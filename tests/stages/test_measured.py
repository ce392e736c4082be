"""Sizes that depend on data."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F  # noqa: N812

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.launches import KernelClass
from dawn_dist.plan.model import OpTable
from dawn_dist.plan.verdict import Status, Verdict
from dawn_dist.runtime.errors import LoadError
from dawn_dist.runtime.program import Program
from dawn_dist.stages import costs
from tests.compiling import TARGETS, VENDORS, Function, assert_matches, check, finish, imported, run_stage

ROWS = ({0: Dim.DYNAMIC},)


def table(rows, kept):
    """Its first column is positive in `kept` rows. With none kept, nothing in it is."""
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows + kept))
    x[:, 0] = torch.where(torch.randperm(rows) < kept, 1.0, -1.0) * (x[:, 0].abs() + 0.1)
    return x if kept else -x.abs()


TABLES = [table(*sizes) for sizes in [(6, 0), (1, 1), (1, 0), (9, 9), (300, 131), (7, 2), (40, 1)]]


def rows(x):
    return x[x[:, 0] > 0]


def updated(x):
    x, mask = x.clone(), x > 0
    x[mask] = x[mask].cumsum(0)
    return x


def count(x):
    return (x[:, 0] > 0).sum().item()


FUNCTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), (x > 1).unflatten(1, (2, 4)).transpose(0, 1).nonzero()),
    "where": lambda x: torch.where(x > 0),
    "masks": lambda x: (x[x > 0], x[:, x[0] > 0], x.masked_select(x[:1] > 0)),
    "a mask beside an index": lambda x: x[x[:, 0] > 0, torch.tensor([3])],
    "one mask twice": lambda x: (lambda mask: x[mask] * x.exp()[mask])(x[:, 0] > 0),
    "a selection of a selection": lambda x: (lambda y: y[y[:, 1] > 0] * 2)(rows(x)),
    "reductions": lambda x: (rows(x).sum(0), rows(x).mean(), rows(x).sum(1), (rows(x) > 1).any()),
    "softmax": lambda x: (rows(x).softmax(0), rows(x).softmax(1)),
    "a sum of products over it": lambda x: (lambda y: y.mT @ y + x[0])(rows(x)),
    "a product as wide as it": lambda x: x @ rows(x).mT,
    "concatenation": lambda x: (lambda y: (torch.cat([x, y, x]), torch.cat([y, y * y]).sum(0)))(rows(x)),
    "slices": lambda x: (lambda y: (y[:3], y[1:], y[::2], y[1:].mT @ y[1:]))(rows(x)),
    "the size as a value": lambda x: (lambda y: (x * y.shape[0], x + y[:1].shape[0]))(rows(x)),
    "reshape": lambda x: (lambda y: (y.reshape(-1), y.mT.flatten(), y.reshape(-1, 2) + 1))(rows(x)),
    "padding": lambda x: F.pad(rows(x), (0, 0, 1, 2), value=3.0),
    "sort": lambda x: x[x > 0].sort(),
    "attention to it": lambda x: (lambda y: F.scaled_dot_product_attention(x[None], y, y))(rows(x)[None]),
    "attention with heads": lambda x: F.scaled_dot_product_attention(*[rows(x)[None, None]] * 3, is_causal=True),
    "attention from it": lambda x: F.scaled_dot_product_attention(rows(x)[None], x[None], x[None]),
    "assignment": updated,
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x[x > 0] * 2),
    "index_add": lambda x: (lambda at: x.index_add(0, at, x[at].exp()))(torch.where(x[:, 0] > 0)[0]),
    "unique": lambda x: (x * 2).long().unique(return_inverse=True, return_counts=True),
    "unique of a selection": lambda x: x[x > 0].round().unique(),
    "unique_consecutive": lambda x: (x > 0).int().unique_consecutive(return_inverse=True, return_counts=True),
    "repeat_interleave": lambda x: x.repeat_interleave((x[:, 0] * 3).relu().long(), 0),
    "bincount": lambda x: (x[x > 0] * 3).long().bincount(),
    "item": lambda x: (lambda n: (torch.arange(n), x.new_ones(n + 1, 2) * n))(count(x)),
    "item in topk": lambda x: x[:, 0].topk(count(x)),
    "items in a split": lambda x: [part * 2 for part in x.split([count(x), (x[:, 0] <= 0).sum().item()])],
    "a mask of no input": lambda x: x[:, torch.arange(8) % 3 == 0] * 2,
    "a mask that is a constant": lambda x: x[:, torch.tensor([True, False, False, True] * 2)] * 2,
    "item in a slice": lambda x: (lambda n: (x[:n], x[n:] * 2, x[: 2 * n], x[-n:]))(count(x)),
}
QUICK = (
    "masks",
    "a selection of a selection",
    "a sum of products over it",
    "concatenation",
    "the size as a value",
    "attention to it",
    "assignment",
    "item in a slice",
)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FUNCTIONS])
def test_any_count_matches_pytorch(name):
    compiled = check(FUNCTIONS[name], table(5, 3), dynamic_shapes=ROWS)
    for x in TABLES:
        assert_matches(compiled, Function(FUNCTIONS[name]), [x])


@pytest.fixture(scope="module")
def expert():
    """A layer that takes only some rows, and its program."""
    torch.manual_seed(0)
    module = Function(lambda weight, x: F.linear(rows(x), weight).relu(), [torch.randn(40, 8)])
    return module, check(module, table(5, 3), dynamic_shapes=(ROWS,))


def contractions(compiled):
    return [kernel.id for kernel in compiled.linked.plan.kernels if kernel.kind is KernelClass.CONTRACTION]


def test_a_product_over_the_selected_rows_has_the_kernel_of_any_dynamic_size(expert):
    plain = check(lambda w, x: F.linear(x, w).relu(), table(5, 3), weights=[torch.randn(40, 8)], dynamic_shapes=ROWS)
    assert len(contractions(plain)) == 1
    assert contractions(expert[1]) == contractions(plain)


def test_threads_share_a_program_whose_counts_differ(expert):
    module, compiled = expert
    with Program(compiled.linked, compiled.blobs.get) as program, ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda x: program(x.numpy()), TABLES * 10))
    for result, x in zip(results, TABLES * 10, strict=True):
        np.testing.assert_allclose(result, module(x).numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize("kept", [0, 13])
def test_a_launch_s_cost_is_that_of_the_measured_size(expert, kept):
    compiled = expert[1]
    texts = {name: compiled.text(f"partition.kernel/{name}") for name in compiled.linked.kernels}
    with Program(compiled.linked, compiled.blobs.get) as program:
        found = costs.measure(program, texts, [table(20, kept).numpy()], seconds=0)
    assert sum(cost.flops for cost in found) == 2 * kept * 8 * 40


def test_verify_finds_the_kernel_at_fault_after_a_measurement(expert):
    blobs = expert[1].blobs
    parts = finish(expert[1].parts, blobs, edit=lambda text: text.replace("arith.mulf", "arith.subf")).parts
    parts |= {name: digest for name, digest in expert[1].parts.items() if name.startswith("partition.")}
    verdict = codec.decode(blobs[run_stage("verify", parts, blobs)["verify.report"]], Verdict)
    assert (verdict.status, [verdict.kernel]) == (Status.FAILED, contractions(expert[1])), verdict.reason


@pytest.mark.parametrize("gpu", VENDORS)
def test_a_gpu_refuses_with_the_op(expert, gpu):
    compiled = expert[1]
    with pytest.raises(StageError, match="depends on data, which only a CPU target supports") as refusal:
        run_stage("partition", compiled.parts, compiled.blobs, TARGETS[gpu])
    assert codec.decode(compiled.blobs[compiled.linked.ops], OpTable)[refusal.value.op].kind == "aten.index.Tensor"


def test_a_plan_that_never_measures_its_dimension_is_refused(expert):
    linked = expert[1].linked
    plan = replace(linked.plan, call=tuple(replace(launch, measures=None) for launch in linked.plan.call))
    with pytest.raises(LoadError, match="measured_0"):
        Program(replace(linked, plan=plan), expert[1].blobs.get)


def test_a_count_that_the_model_cannot_take_names_its_op():
    def function(x, length):
        y = rows(x)
        return y[1] + y.amax(0), y + x[x[:, 1] > 0], x.new_ones(length.item())

    good = table(9, 4)
    good[:, 1] = good[:, 0].flip(0)
    unequal = good.clone()
    unequal[:, 1] = 1
    compiled = check(function, good, torch.tensor(3))
    with Program(compiled.linked, compiled.blobs.get) as program:
        for x, length, kind, message in [
            (table(9, 1), 3, ValueError, r"allow measured_0 = 1 from aten.index.Tensor .*: it needs measured_0 >= 2"),
            (unequal, 3, ValueError, r"measured_0 = 4 from .*measured_1 = 9 from .*needs measured_1 == measured_0"),
            (good, -2, ValueError, r"measured_2 = -2 from .*cannot be negative"),
            (good, 1 << 50, MemoryError, f"too large: with .*measured_2 = {1 << 50} from"),
        ]:
            with pytest.raises(kind, match=message):
                program(x.numpy(), np.array(length))
            for got, wanted in zip(program(good.numpy(), np.array(2)), function(good, torch.tensor(2)), strict=True):
                np.testing.assert_array_equal(got, wanted.numpy())


def test_an_item_that_is_only_a_value_is_not_measured():
    compiled = check(lambda x, n: x * n.item(), table(3, 1), torch.tensor(-4))
    assert len(compiled.linked.plan.phases) == 1


def test_a_size_that_depends_on_data_is_refused_inside_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: rows(x).sum(0), lambda x: x.sum(0), [x])

    with pytest.raises(StageError, match="depends on data"):
        imported(Function(function), [table(3, 1)])
