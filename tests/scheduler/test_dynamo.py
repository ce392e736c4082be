"""`torch.compile` with Dawn as its backend, beside eager PyTorch."""

import copy

import numpy as np
import pytest
import torch

import dawn_dist
from dawn_dist.api import compiling
from dawn_dist.artifacts.store import Store


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=1.0):
        self.calls += 1
        y = self.layer(x).t().contiguous().t() * scale
        if y.sum() > 0:
            return {"y": y.t().view(-1).tanh(), "rows": x.shape[0], "first": x[0]}
        return {"y": -y, "rows": None, "first": x[0]}


def test_graph_breaks_mutation_views_and_changing_sizes(tmp_path):
    model = Branching()
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend="dawn", options={"store": tmp_path})
    for rows, scale in ((4, 1.0), (4, -1.0), (3, 2.5)):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))[-rows:]
        got, wanted = compiled(x, scale), eager(x, scale)
        torch.testing.assert_close(got, wanted)
        assert got["first"].data_ptr() == x.data_ptr()
    assert model.calls == 3
    runs = Store.open(str(tmp_path)).runs
    statuses = [job.status for request in runs.requests() for job in runs.load(request).snapshot.jobs]
    assert (len(statuses) > 3, set(statuses)) == (True, {"verified"})
    with pytest.raises(dawn_dist.CompileError, match="for inference"):
        got["y"].sum().backward()


@pytest.fixture
def programs(monkeypatch):
    made, compile_one = [], compiling.compile_one

    def recording(*arguments):
        made.append(compile_one(*arguments))
        return made[-1]

    monkeypatch.setattr(compiling, "compile_one", recording)
    return made


@pytest.mark.parametrize("freeze", [False, True])
def test_every_change_to_the_weights_is_seen(freeze, programs, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 4)), torch.randn(2, 8)
    compiled = torch.compile(model, backend="dawn", options={"freeze": freeze, "store": tmp_path, "verify": False})
    (first, second), later = model, []
    earlier = first.bias.detach().numpy()
    changes = (
        lambda: first.weight.data.mul_(2),
        lambda: earlier.fill(3),
        lambda: later.append(np.from_dlpack(second.weight.detach())) or later[0].fill(0.25),
        lambda: later[0].fill(0.5),
        lambda: setattr(second.bias, "data", torch.ones(4)),
    )
    compiled(x)
    # This takes a pointer that could write, and changes nothing.
    first.weight.data_ptr()
    compiled(x)
    assert [len(program.signature.weights) for program in programs] == [4 * freeze]
    for change in changes:
        change()
        torch.testing.assert_close(compiled(x), model(x))
    assert len(programs) == 1 + len(changes) * freeze


class Averaging(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5)
        self.register_buffer("mean", torch.zeros(5))
        self.register_buffer("slow", torch.zeros(5))

    def forward(self, x):
        self.layer.bias.data.mul_(0.5)
        y = self.norm(self.layer(x))
        self.mean.data.mul_(0.5).add_(x.mean(0))
        torch._foreach_lerp_([self.slow], [x[0]], 0.1)
        return y - self.mean, y.detach()[0]


@pytest.mark.parametrize("freeze", [False, True])
def test_writes_that_a_tensors_version_misses_take_effect(freeze, programs):
    model = Averaging()
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend="dawn", options={"freeze": freeze})
    for batch in (torch.randn(36, 5) * 2 + 4).split(12):
        got = compiled(batch)
        torch.testing.assert_close(got, eager(batch))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert ([output.requires_grad for output in got], len(programs)) == ([True, False], 1)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_moves_the_weights(foreach):
    ours = torch.nn.Linear(6, 2)
    theirs, x = copy.deepcopy(ours), torch.randn(3, 6)
    fast, slow = (torch.optim.Adam(net.parameters(), 0.1, foreach=foreach).step for net in (ours, theirs))
    for step, net in [(torch.compile(fast, backend="dawn"), ours), (slow, theirs)] * 2:
        net(x).square().sum().backward()
        step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_inputs_that_share_memory_only_in_a_later_call():
    def function(a, b):
        a.mul_(2)
        return a + b

    compiled = torch.compile(function, backend="dawn", dynamic=False)
    for start in (4, 1, 2):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        other = (ours.clone(), theirs.clone()) if start == 4 else (ours, theirs)
        got, wanted = compiled(ours[:4], other[0][start : start + 4]), function(theirs[:4], other[1][start : start + 4])
        torch.testing.assert_close((got, ours), (wanted, theirs))


def test_a_write_to_memory_that_two_storages_share_is_refused():
    compiled, table = torch.compile(lambda a, b: b + a.mul_(2), backend="dawn"), np.ones((4, 2), np.float32)
    assert compiled(torch.from_numpy(table[:, 0]), torch.from_numpy(table[:, 1])).tolist() == [3] * 4
    with pytest.raises(dawn_dist.CompileError, match="shares memory"):
        compiled(torch.from_numpy(table[:, 0]), torch.from_numpy(table[:, 0]))
    assert table.tolist() == [[2, 1]] * 4


def test_an_empty_tensor_is_filled_after_a_graph_break():
    def model(x):
        first, second, doubled = torch.empty_like(x), x.new_empty(2, 3), x * 2
        torch._dynamo.graph_break()
        return first.copy_(doubled), second.fill_(1)

    x = torch.randn(3, 2).T
    torch.testing.assert_close(torch.compile(model, backend="dawn")(x), model(x), check_stride=True)


def test_writes_and_views_that_an_ops_schema_hides():
    def model(x, mean, variance):
        x.type_as(mean).add_(1)
        y = torch.nn.functional.instance_norm(x, mean, variance)
        torch.einsum("bii->bi", y).zero_()
        torch.atleast_3d(y).mul_(2)
        torch.broadcast_tensors(y, mean)[0].sub_(1)
        y.sum_to_size(y.shape).neg_()
        return y, torch.einsum("bij,bkj->bik", y, y)

    ours = torch.randn(2, 3, 3), torch.zeros(3), torch.ones(3)
    theirs = copy.deepcopy(ours)
    torch.testing.assert_close((torch.compile(model, backend="dawn")(*ours), ours), (model(*theirs), theirs))


def test_layouts_types_and_an_op_with_no_derivative():
    def function(image, half, scale, weight):
        y = image.relu()
        return y, half * 2, (image * scale).flatten()[::2], weight.t(), weight // 2

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    inputs = image, torch.randn(4, 3).bfloat16().t(), torch.ones(1).expand(5), torch.randn(3, 2, requires_grad=True)
    got, wanted = torch.compile(function, backend="dawn")(*inputs), function(*inputs)
    torch.testing.assert_close(got, wanted, check_stride=True)
    got[3].sum().backward()
    assert inputs[3].grad.eq(1).all()
    assert image.untyped_storage().resizable()


def test_attention_stays_one_kernel_and_nothing_is_saved_for_a_gradient(programs):
    layer, x = torch.nn.Linear(16, 16), torch.randn(1, 2, 9, 16)

    def function(x):
        return torch.nn.functional.scaled_dot_product_attention(layer(x), x, x, is_causal=True)

    torch.testing.assert_close(torch.compile(function, backend="dawn")(x), function(x))
    (program,) = programs
    classes = [kernel.kind for kernel in program.linked.plan.kernels]
    assert (len(program.signature.outputs), classes.count("attention"), "reduction" in classes) == (1, 1, False)


def test_a_size_that_depends_on_data():
    def function(x):
        return x[x > 0] * 2

    compiled = torch.compile(function, backend="dawn", fullgraph=True)
    for x in torch.randn(2, 9):
        torch.testing.assert_close(compiled(x), function(x))


def test_memory_outside_an_input_is_not_made_up():
    compiled = torch.compile(lambda x: x.as_strided((2,), (1,)) + 1, backend="dawn")
    with pytest.raises(dawn_dist.CompileError, match="part of a larger tensor"):
        compiled(torch.arange(8.0)[::2])


def test_inference_mode_and_a_write_to_a_view_after_a_graph_break():
    def function(x):
        x += 1
        whole = x * 2
        views = whole.t()[1:], whole[0].expand(3, 2)
        torch._dynamo.graph_break()
        whole.add_(1)
        return x, views

    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(function, backend="dawn")(torch.eye(2)), function(torch.eye(2)))


def test_a_gradient_does_not_skip_a_write_to_an_input():
    activation = torch.ones(3, requires_grad=True) * 2
    torch.compile(lambda x: x.mul_(3), backend="dawn")(activation)
    assert activation.tolist() == [6, 6, 6]
    with pytest.raises(dawn_dist.CompileError, match="for inference"):
        activation.sum().backward()


def test_an_op_with_no_lowering_is_blamed_on_the_users_line():
    with pytest.raises(dawn_dist.CompileError, match=r"rand.*test_dynamo\.py:\d+"):
        torch.compile(lambda x: x + torch.rand(3), backend="dawn")(torch.ones(3))
    with pytest.raises(dawn_dist.CompileError, match=r"dropout\S* \(op \d+\)"):
        torch.compile(torch.nn.Dropout(), backend="dawn")(torch.ones(3))


def test_constants_a_gradient_of_the_models_own_and_writes_to_parts_and_to_data():
    def function(part, average, x):
        part[:, 1] = 5
        average.data = average.data * 0.5 + x
        return torch.func.grad(lambda y: torch.matmul(y.sin(), torch.tensor([1.0, 2.0, 3.0])))(x), part[1:]

    ours = torch.randn(6, 6), torch.nn.Parameter(torch.randn(3)), torch.randn(3)
    theirs, compiled = copy.deepcopy(ours), torch.compile(function, backend="dawn")
    for _ in range(2):
        got, wanted = compiled(ours[0][1:5:2, 1:], *ours[1:]), function(theirs[0][1:5:2, 1:], *theirs[1:])
        torch.testing.assert_close((got, ours), (wanted, theirs))
