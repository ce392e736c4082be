"""One program serves a prompt and each next token, and its cache grows where it is."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from torch.export import Dim

from dawn_dist.plan import codec, shapes
from dawn_dist.plan.launches import KernelClass
from dawn_dist.plan.model import DType, Signature
from dawn_dist.runtime import comparison
from dawn_dist.runtime.errors import InputShapeError, LoadError
from dawn_dist.runtime.program import Program
from examples.generate import Decoder, greedy
from tests.compiling import HERE, VENDORS, Function, assert_matches, check, finish, imported

PLACES = [HERE, *VENDORS]


@cache
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    decoder = Decoder(transformers.LlamaForCausalLM(config).eval())
    return decoder.model, imported(decoder, *decoder.example())


@cache
def compiled_llama(chip):
    return finish(*llama()[1], chip)


def load(compiled):
    if compiled.linked.target.kind == "cpu":
        return Program(compiled.linked, compiled.blobs.get)
    return Program(compiled.linked, compiled.blobs.get, driver=compiled.simulator(), outputs_on_device=True)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array._view().address


@pytest.mark.parametrize("chip", [HERE, *(pytest.param(chip, marks=pytest.mark.slow) for chip in VENDORS)])
def test_a_decoder_generates_what_transformers_does(chip):
    prompt, count, program = np.array([[3, 9, 27], [4, 16, 14]]), 9, load(compiled_llama(chip))

    def logits_on_host(*inputs):
        logits, *rest = program(*inputs)
        return on_host(logits), *rest

    logits_on_host.signature = program.signature
    expected = llama()[0].generate(torch.tensor(prompt), max_new_tokens=count, do_sample=False, eos_token_id=None)
    assert_array_equal(np.stack([*islice(greedy(logits_on_host, prompt), count)], 1), expected[:, -count:])


def test_only_attention_reads_a_decoder_s_cache():
    """So grouped keys are not repeated in memory."""
    plan = compiled_llama(HERE).linked.plan
    copies = {append.launch for append in plan.appends}
    assert len(copies) == 2
    for launch in (launch for number, launch in enumerate(plan.call) if number not in copies):
        sizes = [shapes.product(view.shape) for view in launch.reads if view.dtype.is_float]
        is_attention = plan.kernel(launch.kernel).kind is KernelClass.ATTENTION
        if any("past" in shapes.symbols(size) for size in sizes) and not is_attention:
            # The scan for NaN writes only a table of blocks, and for one token it reads one row of each head.
            assert [view.dtype for view in launch.writes] == [DType.I8]
            short, long = ({"batch": 1, "new": 1, "past": past} for past in (100, 100_000))
            assert [shapes.evaluate(n, short) for n in sizes] == [shapes.evaluate(n, long) for n in sizes]


class Padded(Decoder):
    def forward(self, input_ids, new_mask, old_mask, cache):
        mask = torch.cat([old_mask, new_mask], 1)
        past = transformers.DynamicCache([cache], self.model.config)
        logits = self.model(input_ids, attention_mask=mask, cache=past, use_cache=True).logits
        return logits, mask, past.layers[0].keys, past.layers[0].values


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_padded_batch_whose_mask_grows_too(attention):
    def inputs(batch, new, past):
        mask = torch.ones(batch, past + new, dtype=torch.long)
        mask[1:, 1:3] = 0
        keys, values = torch.randn(2, batch, 2, past, 16)
        return torch.randint(50, (batch, new)), mask[:, past:], mask[:, :past], [keys, values]

    module = Padded(copy.deepcopy(llama()[0])).eval()
    module.model.set_attn_implementation(attention)
    batch, new, past = Dim("batch"), Dim("new"), Dim("past")
    dims = {0: batch, 1: new}, {0: batch, 1: new}, {0: batch, 1: past}, [{0: batch, 2: past}] * 2
    compiled = finish(*imported(module, inputs(2, 4, 0), dims))
    assert len(compiled.linked.plan.appends) == 3
    assert [kind for kind, _ in compiled.launched].count(KernelClass.ATTENTION) == 1
    for sizes in [(2, 5, 0), (1, 1, 0), (3, 1, 9), (2, 3, 70)]:
        *given, kept = inputs(*sizes)
        with torch.no_grad():
            expected = module(*given, kept)
        for got, wanted in zip(compiled(*given, *kept), expected, strict=True):
            assert comparison.compare(got, wanted.numpy()).mismatch is None


def history(old, new):
    whole = torch.cat([old, new * 2], 1)
    return whole.sum(1), whole


@cache
def imported_history():
    batch = Dim("batch")
    dims = ({0: batch, 1: Dim("past")}, {0: batch, 1: Dim("new")})
    return imported(Function(history), (torch.randn(2, 4, 5), torch.randn(2, 3, 5)), (dims,))


@cache
def compiled_history(chip):
    return finish(*imported_history(), chip)


def step(program, old, seed=0, length=1):
    """Checks the call, and gives the longer cache."""
    new = np.random.default_rng(seed).standard_normal((old.shape[0], length, 5), np.float32)
    expected = np.concatenate([on_host(old), new * 2], 1)
    total, whole = program(old, new)
    assert_array_equal(on_host(whole), expected)
    assert_allclose(on_host(total), expected.sum(1), atol=1e-4)
    return whole


EMPTY = np.empty((2, 0, 5), np.float32)


@pytest.mark.parametrize("chip", PLACES)
def test_a_cache_moves_only_when_its_length_has_doubled(chip):
    program, caches = load(compiled_history(chip)), [EMPTY]
    for seed in range(40):
        caches.append(step(program, caches[-1], seed))
    moves = [n for n in range(2, 41) if address(caches[n]) != address(caches[n - 1])]
    assert moves == [3, 7, 15, 31]
    for earlier in caches[1:]:
        assert_array_equal(on_host(earlier), on_host(caches[-1])[:, : earlier.shape[1]])


@pytest.mark.parametrize("chip", VENDORS)
def test_a_gpu_neither_copies_its_cache_nor_launches_the_copy(chip, monkeypatch):
    compiled, moved, launched = compiled_history(chip), [], []
    driver = compiled.simulator()
    program = Program(compiled.linked, compiled.blobs.get, driver=driver, outputs_on_device=True)
    old, new = step(program, EMPTY, length=30), np.ones((2, 1, 5), np.float32)
    contents, launch = driver.contents, driver.launch
    monkeypatch.setattr(driver, "contents", lambda at, nbytes: moved.append(nbytes) or contents(at, nbytes))
    monkeypatch.setattr(driver, "launch", lambda *arguments: launched.append(launch(*arguments)))
    program(old, new)
    assert max(moved) == new.nbytes
    assert len(launched) == len(compiled.linked.plan.call) - 1


@pytest.mark.parametrize("chip", PLACES)
def test_a_cache_that_is_used_again_keeps_every_branch(chip):
    program = load(compiled_history(chip))
    trunk = step(program, EMPTY, length=6)
    first = step(program, trunk, seed=1)
    before = on_host(first).copy()
    second = step(program, trunk, seed=2)
    step(program, second, seed=3)
    assert address(trunk) == address(first) != address(second)
    assert_array_equal(on_host(first), before)


@pytest.mark.parametrize("chip", PLACES)
def test_a_cache_may_be_any_other_input(chip):
    program = load(compiled_history(chip))
    old = step(program, EMPTY, length=3)
    assert_array_equal(on_host(program(old, old)[1]), np.concatenate([on_host(old), on_host(old) * 2], 1))


@pytest.mark.parametrize("chip", VENDORS)
def test_a_gpu_also_takes_and_gives_a_cache_on_the_host(chip):
    compiled = compiled_history(chip)
    program = Program(compiled.linked, compiled.blobs.get, driver=compiled.simulator())
    step(program, step(program, step(program, EMPTY, length=3)), length=2)
    step(load(compiled), np.ones((3, 4, 5), np.float32))


def test_no_write_by_the_user_reaches_another_array():
    program = load(compiled_history(HERE))
    own = step(program, np.ones((2, 3, 5), np.float32))
    own[0] = 7
    shared = step(program, own)
    assert not np.shares_memory(own, shared)
    with pytest.raises(ValueError, match="read-only"):
        shared[0] = 7
    with pytest.raises(ValueError, match="WRITEABLE"):
        shared.flags.writeable = True


def test_a_cache_may_be_cut_reordered_or_given_to_another_program():
    program = load(compiled_history(HERE))
    whole = step(program, EMPTY, length=6)
    before = whole.copy()
    for changed in (whole[:, :4], whole[::-1], whole[[1, 1, 0]], whole[:, :0]):
        step(program, changed, seed=1)
    assert_array_equal(whole, before)
    assert address(step(load(compiled_history(HERE)), whole)) == address(whole)


def test_one_of_many_threads_gets_the_room():
    program = load(compiled_history(HERE))
    trunk = step(program, EMPTY, length=6)
    with ThreadPoolExecutor(4) as pool:
        branches = list(pool.map(lambda seed: step(program, trunk, seed), range(16)))
    assert sum(address(branch) == address(trunk) for branch in branches) == 1
    assert len({branch.tobytes() for branch in branches}) == 16


def test_a_plan_whose_append_is_another_launch_is_refused():
    compiled = compiled_history(HERE)
    (append,), plan = compiled.linked.plan.appends, compiled.linked.plan
    wrong = replace(plan, appends=(replace(append, launch=append.launch + 1),))
    with pytest.raises(LoadError, match="does not fit"):
        Program(replace(compiled.linked, plan=wrong), compiled.blobs.get)


def test_only_a_cache_may_be_empty_and_only_if_its_dimension_allows_it():
    def minima(parts, blobs):
        return {d.name: d.minimum for d in codec.decode(blobs[parts["import.signature"]], Signature).dimensions}

    assert minima(*imported_history()) == {"batch": 1, "past": 0, "new": 1}
    inputs, dims = (torch.randn(2, 4, 5), torch.randn(2, 3, 5)), ({1: Dim("past", min=1)}, None)
    assert minima(*imported(Function(history), inputs, (dims,))) == {"past": 1}


def test_an_input_that_is_also_read_by_itself_is_no_cache_but_may_be_empty():
    def function(old, new):
        whole = torch.cat([old, new], 0)
        return whole, whole * old.shape[0], old.sum(0), old.T @ old, old * 2

    dims = ({0: Dim("past")}, {0: Dim("new")})
    compiled = check(function, torch.empty(0, 20), torch.randn(2, 20), dynamic_shapes=dims, chip=PLACES[::-1])
    assert compiled.linked.plan.appends == ()
    assert_matches(compiled, Function(function), [torch.randn(3, 20), torch.randn(1, 20)])


def _beside_a_cache(function):
    """The program of a model that also returns a function of its cache, and a call of it with an empty cache."""
    model = Function(lambda old, new: (torch.cat([old, new], 0), function(old)))
    dims = (({0: Dim("past")}, {0: Dim("new")}),)
    compiled = finish(*imported(model, (torch.randn(3, 4), torch.randn(2, 4)), dims), HERE)
    assert_matches(compiled, model, [torch.randn(1, 4), torch.randn(2, 4)])
    return compiled, model, [torch.empty(0, 4), torch.randn(2, 4)]


@pytest.mark.parametrize(
    "function",
    [lambda x: x.amax(0), torch.min, lambda x: x.max(0).indices, torch.argmin, lambda x: x.aminmax(dim=0).max],
    ids=["amax", "min", "max along an axis", "argmin", "aminmax"],
)
def test_the_extreme_of_an_empty_cache_is_refused_as_pytorch_refuses_it(function):
    compiled, model, empty = _beside_a_cache(function)
    with pytest.raises((IndexError, RuntimeError)):
        model(*empty)
    with pytest.raises(InputShapeError, match=r"past = 0.*extreme"):
        Program(compiled.linked, compiled.blobs.get)(*(tensor.numpy() for tensor in empty))


def test_other_reductions_take_an_empty_cache():
    assert_matches(*_beside_a_cache(lambda x: torch.cat([x.amax(1), x.softmax(0).sum(0), (x > 0).any(0).float()])))
