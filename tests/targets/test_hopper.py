"""What only NVIDIA's schedules have: `wgmma`, sliced tiles, FlashAttention and early starts, in the simulator."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F  # noqa: N812
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from dawn_dist.errors import StageError
from dawn_dist.runtime.program import Program
from dawn_dist.simulator.device import Simulator
from dawn_dist.simulator.faults import Violation, ViolationError
from tests.compiling import Function, assert_matches, finish, imported
from tests.targets.test_gpu import product_report, whole

HOPPER, NVIDIA = "cuda:sm_90", ("cuda:sm_80", "cuda:sm_90")


def ragged_product(kind):
    module = Function(lambda x, y, z: (x.to(kind) @ y.to(kind).mT).float() + z)
    inputs = whole(2, 135, 328), whole(2, 262, 328), whole(135, 262)
    return module, inputs, imported(module, inputs)


@pytest.mark.parametrize(
    ("kind", "tiles"),
    [
        (torch.float16, ["128x256x64", "256x64x32", "64x32x128", "64x64x16", "32x32x128", "32x64x256"]),
        (torch.bfloat16, ["128x128x64", "32x32x64"]),
        (torch.float32, ["32x32x128", "32x64x64", "128x64x16"]),
        (torch.float64, ["32x32x32"]),
    ],
    ids=["f16", "bf16", "f32", "f64"],
)
def test_every_arrangement_gives_the_same_product(kind, tiles):
    module, inputs, parts = ragged_product(kind)
    for tile in tiles:
        compiled = finish(*parts, HOPPER, tile=tile)
        assert_matches(compiled, module, inputs)
        assert ("slices" in product_report(compiled).schedule) == tile.startswith("32")
        assert ("wgmma" in product_report(compiled).schedule) == (kind.itemsize == 2 and not tile.startswith("32"))


def test_the_simulator_sees_a_missing_fence_wait_or_alignment():
    _, inputs, parts = ragged_product(torch.float16)
    compiled = finish(*parts, HOPPER, tile="64x64x32")

    def run(old, new):
        texts = {name: compiled.text(f"llvm.ir/{name}") for name in compiled.linked.kernels}
        assert any(re.search(old, text) for text in texts.values())
        device = Simulator({name: re.sub(old, new, text) for name, text in texts.items()})
        with Program(compiled.linked, compiled.blobs.get, driver=device) as program:
            return program(*(each.numpy() for each in inputs))

    for old, new, violation in [
        (r"tail call void @llvm.nvvm.fence.proxy.*", "", Violation.NO_PROXY_FENCE),
        (r"(wgmma.wait_group.sync.aligned\(i64) 1", r"\1 2", Violation.WRITE_AFTER_READ),
        (r"(cp.async.wait.group\(i32) 5", r"\1 6", Violation.READ_IN_FLIGHT),
        ("undef, align 1024", "undef, align 128", Violation.OUT_OF_BOUNDS),
    ]:
        with pytest.raises(ViolationError) as error:
            run(old, new)
        assert error.value.violation is violation


def test_what_lies_beyond_a_product_fails_no_check():
    module = Function(lambda x, y: 12 // (x @ y).long())
    inputs = torch.ones(9, 4), torch.ones(4, 10)
    compiled = finish(*imported(module, inputs), HOPPER)
    assert len(compiled.launched) <= 2
    assert_matches(compiled, module, inputs)
    with pytest.raises(ZeroDivisionError):
        compiled(inputs[0] * (torch.arange(9) < 8)[:, None], inputs[1])


def test_a_short_kernel_waits_before_it_touches_memory_and_a_long_one_does_not_start_early():
    for rows, starts_early in ((8, True), (100_000, False)):
        compiled = finish(*imported(Function(lambda x: x.softmax(-1)), [torch.zeros(rows, 64)]), HOPPER)
        ((name, kernel),) = compiled.linked.kernels.items()
        order = re.findall(
            r"griddepcontrol.wait|ld.global.nc|ld.global|st.global", compiled.text(f"codegen.assembly/{name}")
        )
        assert kernel.report.gpu.starts_early == (order[0] == "griddepcontrol.wait") == starts_early
        assert ("ld.global.nc" in order) != starts_early


def test_a_tile_of_attention_that_needs_too_much_static_memory_is_refused():
    parts = imported(Function(F.scaled_dot_product_attention), [torch.zeros(1, 1, 40, 64) for _ in range(3)])
    with pytest.raises(StageError, match="static shared memory"):
        finish(*parts, HOPPER, tile="128x128x64")


def _attentions():
    def operands(queries, keys, depth, width, heads=2):
        shapes = (2, queries, depth), (heads, keys, depth), (heads, keys, width)
        return [torch.randn(1, *shape).bfloat16().float() for shape in shapes]

    def window(_batch, _head, query, key):
        return (query - key).abs() < 30

    def tilted(score, _batch, head, query, key):
        return score - (head + 1) * (query - key).abs() / 16

    torch.manual_seed(0)
    attend, seen = F.scaled_dot_product_attention, torch.rand(150, 200) < 0.5
    seen[:, 64:128] = seen[3] = seen[64:128, :64] = False
    infinite = operands(20, 70, 32, 32)
    infinite[2][0, 0, -1, 5] = torch.inf
    blocks = create_block_mask(window, None, None, 200, 200, "cpu", BLOCK_SIZE=64)
    return {
        "odd sizes": (attend, operands(67, 131, 40, 23)),
        "causal, deep and wide": (lambda *qkv: attend(*qkv, is_causal=True), operands(140, 140, 128, 136)),
        "one query of grouped heads": (lambda *qkv: attend(*qkv, enable_gqa=True), operands(1, 97, 64, 64, heads=1)),
        "hidden rows and blocks": (lambda *qkv: attend(*qkv[:3], qkv[3]), [*operands(150, 200, 32, 64), seen]),
        "a large negative scale": (lambda *qkv: attend(*qkv, scale=-4.0), operands(64, 128, 16, 16)),
        "an infinite last value": (attend, infinite),
        "flex": (lambda *qkv: flex_attention(*qkv, tilted, blocks), operands(200, 200, 32, 32)),
    }


def assert_within_rounding(got, exact):
    """The weights and the result are each rounded to float16 once."""
    np.testing.assert_allclose(got, exact, rtol=0, atol=2**-9 * np.abs(exact[np.isfinite(exact)]).max())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", _attentions())
def test_flash_attention(case):
    function, inputs = _attentions()[case]
    parts = imported(Function(lambda *qkv: function(*(x.half() for x in qkv[:3]), *qkv[3:]).float()), inputs)
    for gpu in NVIDIA:
        compiled = finish(*parts, gpu)
        (report,) = [report for kind, report in compiled.launched if kind == "attention"]
        assert report.schedule.startswith("FlashAttention") or (gpu, case) == (NVIDIA[0], "causal, deep and wide")
        assert_within_rounding(compiled(*inputs)[0], function(*inputs).numpy())


def test_flash_attention_of_any_length():
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True)

    dynamic = ([{2: torch.export.Dim("length")}] * 3,)
    module, example = Function(lambda *qkv: attend(*(x.half() for x in qkv)).float()), [*torch.zeros(3, 1, 2, 9, 32)]
    compiled = finish(*imported(module, [x.clone() for x in example], tuple(map(tuple, dynamic))), HOPPER)
    for length in (1, 2, 63, 64, 65, 193):
        inputs = torch.randn(3, 1, 2, length, 32).half().float()
        assert_within_rounding(compiled(*inputs)[0], attend(*inputs).numpy())
