"""The GPU schedules in the simulator, and what their binaries and reports say."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from dawn_dist.errors import StageError
from dawn_dist.plan.binaries import ENTRY
from dawn_dist.stages.link import check_object
from dawn_dist.targets.gpu import reports
from dawn_dist.targets.gpu.chips import CHIPS
from tests.compiling import HERE, TARGETS, VENDORS, Function, check, finish, imported, run_stage

GPUS = ("cuda:sm_80", "cuda:sm_90", "rocm:gfx90a", "rocm:gfx942")
HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}


def whole(*shape):
    """Small integers, whose products are exact in every type, so that a half's result must be equal."""
    return torch.randint(-2, 3, shape).float()


def product_report(compiled):
    (report,) = [report for kind, report in compiled.launched if kind == "contraction"]
    return report


@pytest.mark.parametrize("sizes", [(8, 1, 8), (37, 131, 101), (130, 72, 200)], ids=str)
def test_a_float32_product_with_its_epilogue(sizes):
    rows, depth, columns = sizes
    weights = torch.randn(columns, depth) / depth**0.5, torch.randn(columns)
    inputs = torch.randn(rows, depth), torch.randn(rows, columns)
    check(lambda w, b, x, y: F.gelu(F.linear(x, w, b)) + y, *inputs, weights=weights, chip=VENDORS)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("sizes", [(64, 64, 64), (67, 75, 70), (33, 106, 130)], ids=str)
def test_a_half_product_runs_on_the_matrix_unit(gpu, half, sizes):
    rows, depth, columns = sizes
    kind = HALVES[half]
    weights = whole(columns, depth).to(kind), whole(columns).to(kind)
    compiled = check(lambda w, b, x: F.linear(x.to(kind), w, b).float(), whole(rows, depth), weights=weights, chip=gpu)
    assert re.fullmatch(
        rf"((mma\.sync|wgmma).*\.|v_mfma_f32_16x16x16_?){half}.*", product_report(compiled).gpu.matrix_instruction
    )


@pytest.mark.parametrize("tile", ["128x128x32", "256x64x32", "32x128x64", "64x32x32"])
@pytest.mark.parametrize("kind", [torch.float16, torch.float32], ids=str)
def test_any_tile_gives_the_same_product(tile, kind):
    if kind is torch.float32:
        tile = re.sub(r"\d+$", lambda depth: str(int(depth[0]) // 2), tile)
    inputs = whole(2, 261, 200), whole(2, 200, 133)
    compiled = check(lambda x, y: (x.to(kind) @ y.to(kind)).float(), *inputs, chip=VENDORS, tile=tile)
    assert product_report(compiled).gpu.tile == tile


@pytest.mark.parametrize("kind", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("channels", "options"),
    [(3, {"stride": 2, "padding": 3}), (16, {"padding": 1}), (19, {"dilation": 2, "padding": 2})],
)
def test_a_convolution_is_an_implicit_product(kind, channels, options):
    def two(first, second, x):
        return F.conv2d(F.conv2d(x.to(kind), first).clamp(-2, 2), second, **options).float()

    weights = whole(channels, 5, 1, 1).to(kind), whole(37, channels, 3, 3).to(kind)
    compiled = check(two, whole(2, 5, 9, 11), weights=weights, chip=VENDORS)
    assert [report.gpu.tile for kind, report in compiled.launched if kind == "contraction"][-1]


def test_a_view_that_starts_off_a_vector():
    check(
        lambda x, w: (x[:, 1:33] @ w.t(), x[:, 3:35] + 1, x[:, 2:34].sum(1)),
        torch.randn(40, 64),
        torch.randn(24, 32),
        chip=VENDORS,
    )


@pytest.mark.parametrize("gpu", GPUS[:3])
@pytest.mark.parametrize("half", HALVES)
def test_half_attention_runs_on_the_matrix_unit(gpu, half):
    torch.manual_seed(0)
    kind = HALVES[half]
    inputs = [torch.randn(1, 2, 70, 64).to(kind).float() for _ in range(3)]

    def attend(*qkv, kind=kind):
        return F.scaled_dot_product_attention(*(each.to(kind) for each in qkv), is_causal=True).float()

    compiled = finish(*imported(Function(attend), inputs), gpu)
    exact = attend(*inputs, kind=torch.float32).numpy()
    assert np.abs(compiled(*inputs)[0] - exact).max() <= 2 * np.abs(attend(*inputs).numpy() - exact).max()
    (report,) = [report for kind, report in compiled.launched if kind == "attention"]
    assert report.gpu.matrix_instruction
    assert (report.gpu.tile, report.gpu.smaller_tile) == ("64x64x64", "64x32x64")
    smaller = finish(*imported(Function(attend), inputs), gpu, tile=report.gpu.smaller_tile)
    np.testing.assert_array_equal(smaller(*inputs)[0], compiled(*inputs)[0])


def test_a_long_sum_keeps_its_precision():
    check(lambda x: x.mean(), torch.full((5_000_001,), 0.1), chip=VENDORS)


@pytest.mark.parametrize(
    ("gpu", "vector", "shuffle"),
    [(VENDORS[0], r"ld\.global\S*\.v4", "shfl.sync"), (VENDORS[1], "global_load_dwordx4", "ds_bpermute")],
)
def test_rows_are_read_in_vectors_and_reduced_by_shuffles(gpu, vector, shuffle):
    compiled = check(nn.LayerNorm(768), torch.randn(9, 768), chip=gpu)
    assembly = compiled.text(f"codegen.assembly/{compiled.linked.plan.call[0].kernel}")
    assert re.search(vector, assembly)
    assert shuffle in assembly


@pytest.fixture(scope="module")
def large_product():
    """Fake tensors would not import, so the sizes are changed in the IR."""
    parts, blobs = imported(Function(F.linear), [torch.zeros(97, 97, dtype=torch.float16)] * 2)
    for part in ("import.ir", "import.signature"):
        parts[part] = blobs.put(blobs[parts[part]].replace(b"97", b"4096"))
    return parts, blobs


def test_a_large_product_on_hopper_has_wgmma_and_dynamic_shared_memory(large_product):
    compiled = finish(*large_product, "cuda:sm_90")
    report = product_report(compiled)
    assert (report.gpu.tile, report.tiles, report.spills, report.gpu.private) == ("128x256x64", 32 * 16, 0, 0)
    assert report.gpu.matrix_instruction.startswith("wgmma.mma_async.sync.aligned.m64n256k16")
    assert (report.gpu.shared, report.gpu.dynamic_shared, compiled.linked.version) == (192 << 10, 192 << 10, 3)


@pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if gpu != "cuda:sm_90"])
def test_a_large_product_has_large_tiles_and_no_spill(large_product, gpu):
    compiled = finish(*large_product, gpu)
    report = product_report(compiled)
    assert (report.gpu.tile, report.tiles, report.spills, report.gpu.private) == ("128x128x32", 32 * 32, 0, 0)
    assembly = compiled.text(f"codegen.assembly/{compiled.linked.plan.call[0].kernel}")
    wanted = ("ldmatrix", "cp.async.cg", "mma.sync") if "cuda" in gpu else ("ds_read_b128", "v_mfma")
    assert all(instruction in assembly for instruction in wanted)
    if "rocm" in gpu:
        # The next tile's loads are all under way before the products, and are waited for only after them.
        order = "".join(word[0] for word in re.findall(r"global_load|v_mfma|s_waitcnt vmcnt", assembly))
        assert "gggg" + "v" * 32 + "s" in order
        assert ".amdhsa_code_object_version 5" in assembly
    assert report.gpu.shared == (3 if "cuda" in gpu else 2) * 256 * 32 * 2
    assert report.registers + (report.gpu.accumulator_registers or 0) > 128 * 128 // report.gpu.threads


@pytest.mark.parametrize(
    ("tile", "message"),
    [
        ("128x128", "ROWSxCOLUMNSxDEPTH"),
        ("96x128x32", "powers of two"),
        ("16x64x32", "too small"),
        ("256x256x64", "shared memory"),
    ],
)
def test_a_tile_that_cannot_be_is_refused(large_product, tile, message):
    with pytest.raises(StageError, match=message):
        finish(*large_product, "cuda:sm_80", tile=tile)


@pytest.mark.parametrize(
    ("gpu", "figures", "expected"),
    [
        ("cuda:sm_80", (256, 32, 0), 1),
        ("cuda:sm_80", (256, 33, 0), 48 / 64),
        ("cuda:sm_80", (128, 255, 0), 8 / 64),
        ("cuda:sm_80", (128, 32, 48 << 10), 12 / 64),
        ("cuda:sm_80", (32, 16, 0), 32 / 64),
        ("rocm:gfx90a", (256, 64, 0), 1),
        ("rocm:gfx90a", (256, 129, 0), 3 / 8),
        ("rocm:gfx90a", (256, 64, 32 << 10), 2 / 8),
    ],
)
def test_occupancy_is_bound_by_the_scarcest_resource(gpu, figures, expected):
    assert reports.occupancy(CHIPS[gpu], *figures) == expected


def test_real_work_on_one_thread_is_reported():
    serial = [
        finish(*imported(Function(lambda x: x.cumsum(-1)), [torch.zeros(shape)]), "cuda:sm_80")
        .launched[-1][1]
        .gpu.serial
        for shape in ((1, 5000), (2, 5000), (50, 5000), (1, 50))
    ]
    assert serial == [True, True, False, False]


def test_link_reads_machine_and_chip_from_the_binary():
    parts, blobs = imported(Function(torch.neg), [torch.zeros(3)])
    built = {chip: finish(parts, blobs, chip) for chip in (HERE, *GPUS)}
    binaries = {chip: blobs[next(iter(each.linked.kernels.values())).binary] for chip, each in built.items()}
    for target in GPUS:
        check_object("it", binaries[target], TARGETS[target], exports=[ENTRY], imports=set())
        for other in binaries.keys() - {target}:
            same_vendor = other[:4] == target[:4]
            message = (
                f"built for {TARGETS[other].chip}, but"
                if same_vendor
                else f"code for {TARGETS[other].triple.split('-')[0]}"
            )
            swapped = {
                part: blobs.put(binaries[other]) if "binary" in part else digest
                for part, digest in built[target].parts.items()
            }
            with pytest.raises(StageError, match=message):
                run_stage("link", swapped, blobs, TARGETS[target])
