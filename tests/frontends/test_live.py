import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from dawn_dist.errors import StageError
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.shapes import symbol
from tests.frontends.imports import import_live


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Difference(nn.Module):
    def forward(self, left, right, scale=1.0):
        return (left - 2 * right) * scale


def test_weights_are_raw_row_major_bytes_outside_the_ir():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.turned = nn.Parameter(torch.arange(6.0).reshape(2, 3).T)
            self.scalar = nn.Parameter(torch.tensor(1234.5))
            self.register_buffer("keep", torch.tensor([True, False, False])[::2], persistent=False)

        def forward(self, x):
            return x @ self.turned * self.scalar * self.keep

    stored = import_live(Model(), torch.ones(1, 3))
    assert {name: array.tolist() for name, array in stored.weights.items()} == {
        "turned": [[0, 3], [1, 4], [2, 5]],
        "scalar": 1234.5,
        "keep": [True, False],
    }
    assert b"1.2345" not in stored.get(stored.parts["ir"])
    assert stored.examples[0][1][0].tolist() == [[3 * 1234.5, 0]]
    assert "reads" not in stored.parts


LEFT, RIGHT = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    "inputs",
    [
        (torch.tensor(LEFT), torch.tensor(RIGHT, requires_grad=True)),
        [np.asfortranarray(LEFT), RIGHT[::-1], 1.0],
        {"right": np.broadcast_to(np.float32(1), (2, 3)), "left": LEFT.astype(">f4")},
    ],
    ids=["tuple", "list", "keywords"],
)
def test_every_form_of_example_inputs_gives_the_same_import(inputs):
    stored = import_live(Difference(), inputs)
    assert [spec.name for spec in stored.signature.inputs] == ["left", "right"]
    ((given, (output,)),) = stored.examples
    np.testing.assert_array_equal(given, [LEFT, RIGHT])
    np.testing.assert_array_equal(output, LEFT - 2)


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(3)
    twice, apart = import_live(Difference(), (x, x)), import_live(Difference(), (x, x.clone()))
    assert twice.parts == apart.parts


def test_nested_inputs_are_named_and_nested_outputs_flattened():
    class Nested(nn.Module):
        def forward(self, input, Batch, **more):  # noqa: A002, N803
            return {"z": input + Batch["pair"][1], "none": None, "a": (Batch["pair"][0] * 2, more["gain"] + 1)}

    one, two, three, four = (torch.full((size,), float(size)) for size in (1, 2, 3, 4))
    stored = import_live(Nested(), {"gain": four, "Batch": {"pair": [two, three]}, "input": one})
    assert [(spec.name, spec.shape) for spec in stored.signature.inputs] == [
        ("input", (1,)),
        ("Batch_pair_0", (2,)),
        ("Batch_pair_1", (3,)),
        ("gain", (4,)),
    ]
    assert [output.tolist() for output in stored.examples[0][1]] == [[4] * 3, [4] * 2, [5] * 4]


def test_a_module_in_training_is_imported_for_inference_and_left_as_it_was():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Sequential(nn.Dropout(0.5)))
    model[2].eval()
    x = torch.randn(4, 3)
    generators = torch.get_rng_state(), random.getstate()
    stored = import_live(nn.Sequential(model, Apply(lambda x: x + 0 * random.random())), x)
    np.testing.assert_allclose(stored.examples[0][1][0], x.numpy() / np.sqrt(1 + 1e-5), rtol=1e-6)
    assert [part.training for part in model.modules()] == [True, True, True, False, False]
    assert model[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


def test_an_input_that_the_model_writes_to_is_kept():
    x = torch.zeros(3)
    import_live(Apply(lambda x: x.add_(1)), x)
    assert not x.any()


def test_an_exported_program_brings_its_own_example():
    program = torch.export.export(Difference(), (torch.tensor(LEFT),), {"right": torch.tensor(RIGHT)})
    stored = import_live(program, None)
    assert [spec.name for spec in stored.signature.inputs] == ["left", "right"]
    np.testing.assert_array_equal(stored.examples[0][1][0], LEFT - 2)
    assert import_live(program, {"right": RIGHT, "left": LEFT}).parts == stored.parts


def test_dynamic_dimensions_keep_their_names_and_ranges_even_at_size_one():
    model = nn.Linear(4, 2)
    stored = import_live(model, torch.randn(1, 3, 4), {"input": {0: Dim("batch"), 1: Dim("seq", min=3, max=6)}})
    assert stored.signature.dimensions == (Dimension("batch", 1), Dimension("seq", 3, 3, 6))
    assert stored.signature.outputs[0].shape == (symbol("batch"), symbol("seq"), 2)
    assert [x.shape for (x,), _ in stored.examples] == [(1, 3, 4), (5, 6, 4), (2, 4, 4)]
    for (x,), (y,) in stored.examples:
        np.testing.assert_allclose(y, x @ stored.weights["weight"].T + stored.weights["bias"], atol=1e-6)
    ((first, second),) = stored.examples[2][0]
    assert not np.array_equal(first, second)


def test_a_derived_dimension_is_named_after_its_root():
    class Pairs(nn.Module):
        def forward(self, long, short):
            return long[::2] + short

    n = Dim("n")
    stored = import_live(Pairs(), (torch.randn(2), torch.randn(1)), ({0: 2 * n}, [n]))
    assert stored.signature.dimensions == (Dimension("n", 1),)
    assert [(len(long), len(short)) for (long, short), _ in stored.examples] == [(2, 1), (10, 5), (4, 2)]


def test_hints_work_where_a_computed_size_might_be_one():
    stored = import_live(nn.Conv1d(2, 2, 3, stride=2), torch.randn(1, 2, 9), [{0: Dim.DYNAMIC, 2: Dim.AUTO}])
    assert [(each.example, each.minimum) for each in stored.signature.dimensions] == [(1, 1), (9, 3)]


@pytest.mark.parametrize(
    ("function", "dims", "expected"),
    [
        (lambda x: x.reshape(3, 2, -1) + torch.ones(x.shape[0], 1, 1), [Dim("b"), None], "'b' cannot be dynamic"),
        (lambda x: x + torch.ones(10), [None, Dim.DYNAMIC], r"axis 1 of '\w+' cannot be dynamic"),
        (lambda x: x + torch.ones(64)[: x.shape[1]], [None, Dim("s")], r"suggests s = Dim\('s', max=64\)"),
    ],
)
def test_a_model_that_is_not_right_for_every_size_is_refused(function, dims, expected):
    with pytest.raises(StageError, match=expected):
        import_live(Apply(function), torch.randn(3, 10), [dims])


def test_a_branch_on_data_is_refused_with_its_line():
    with pytest.raises(StageError, match=r"test_live.py:\d+: .*depends on a tensor's values"):
        import_live(Apply(lambda x: x + 1 if x.sum() > 0 else x), torch.ones(2))


def test_a_size_that_cannot_be_measured_is_refused_with_its_op_and_line():
    with pytest.raises(StageError, match=r"unique_dim.*test_live.py:\d+.*depends on data"):
        import_live(Apply(lambda x: x.unique(dim=0)), torch.ones(2, 2))


def test_squeezing_a_dynamic_size_of_one_is_refused():
    with pytest.raises(StageError, match="squeeze"):
        import_live(Apply(lambda x: x.squeeze() + 1), torch.randn(1, 4), [{0: Dim("batch")}])


def test_an_exception_in_forward_names_the_users_line():
    def fail(x):
        return x @ torch.ones(5, 5)

    with pytest.raises(StageError, match=rf"test_live.py:{fail.__code__.co_firstlineno + 1}: RuntimeError"):
        import_live(Apply(fail), torch.ones(2, 3))


@pytest.mark.parametrize(
    ("model", "inputs", "dynamic_shapes", "expected"),
    [
        (Difference(), LEFT, None, r"Difference.forward\(left, right, scale\): missing a required argument: 'right'"),
        (Difference(), None, None, "needs example inputs, as in dawn_dist.compile"),
        (Difference(), 7, None, "not int"),
        (Difference(), (np.array(["a"]), RIGHT), None, "numpy.str_"),
        (Difference(), (LEFT, RIGHT), {"lefty": None}, "dynamic_shapes"),
        (torch.relu, LEFT, None, "a model is a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_explained(model, inputs, dynamic_shapes, expected):
    with pytest.raises(StageError, match=expected):
        import_live(model, inputs, dynamic_shapes)
