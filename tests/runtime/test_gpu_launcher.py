"""Both launchers, through the vendors' bindings, on the fake driver. It fails any test that leaks or breaks a rule."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dawn_dist
from dawn_dist.errors import UsageError
from dawn_dist.plan import codec
from dawn_dist.plan.launches import Space
from dawn_dist.plan.model import Dimension
from dawn_dist.plan.verdict import Verdict
from dawn_dist.runtime import archive, errors, host
from dawn_dist.runtime.gpu.workspace import REMEMBERED_GRAPHS
from dawn_dist.runtime.program import Program
from dawn_dist.stages import verify
from dawn_dist.stages.contract import Request
from dawn_dist.targets.gpu.chips import CHIPS
from tests.runtime.fake_driver import kernels, machine
from tests.runtime.gpu_programs import linked_for, load
from tests.runtime.programs import ADD, LOOK_UP, SQUARE, Builder, N, adder, embed, embedder, embedder_inputs, floats

SIZED = [Dimension("n", 4, minimum=0)]


def assert_right(program, n, seed=0):
    inputs = embedder_inputs(n, seed)
    assert_array_equal(program(*inputs), embed(*inputs))


def test_an_exported_program_runs_at_every_size(gpu, tmp_path):
    builder = embedder()
    archive.write(tmp_path / "p.dawn", linked_for(builder, gpu.target), builder.reference(), builder.blobs.get)
    with dawn_dist.load(tmp_path / "p.dawn") as program:
        for n in (5, 0, 1, 300, 5, 7000, 0, 300):
            assert_right(program, n, seed=n)
        assert gpu.machine.held()["stream"] == 1


def test_a_repeated_call_is_one_graph_and_allocates_nothing(gpu):
    with load(gpu, embedder()) as program:
        for n in (9, 4):
            assert_right(program, n)
        before = gpu.machine.calls.copy()
        for seed, n in enumerate((9, 4, 9)):
            assert_right(program, n, seed)
        made = gpu.machine.calls - before
        assert made[gpu.name("GraphLaunch")] == 3
        assert made[gpu.name("MemcpyHtoDAsync")] == 3 * 2
        assert not any(made[gpu.name(role)] for role in ("Alloc", "Free", "LaunchKernel", "GraphCreate", "Memset"))


def test_graphs_are_bounded_and_the_least_recent_goes(gpu):
    with load(gpu, embedder()) as program:
        for n in range(1, REMEMBERED_GRAPHS + 10):
            assert_right(program, 500)
            assert_right(program, n)
        assert gpu.machine.held()["executable graph"] == REMEMBERED_GRAPHS
        assert gpu.machine.calls[gpu.name("GraphCreate")] == REMEMBERED_GRAPHS + 10


def test_a_growing_sequence_seldom_moves_its_memory(gpu):
    with load(gpu, adder(N, dimensions=SIZED)) as program:
        for n in range(100, 200):
            assert_array_equal(program(floats(n), floats(n)), 2 * floats(n))
        assert gpu.machine.calls[gpu.name("Free")] <= 2 * 3


def test_weights_pass_through_one_at_a_time(gpu):
    builder, size = Builder(), 10_000
    total = builder.input("x", size)
    for seed in range(6):
        packed = builder.launch(
            SQUARE, [builder.weight(floats(size, seed=seed))], builder.buffer(Space.CONSTANT, size), "load"
        )
        total = builder.launch(ADD, [total, packed], builder.buffer(Space.TEMPORARY, size))
    builder.launch(ADD, [total, builder.weight(floats(size, seed=9))], builder.output("y", size))
    builder.weight(floats(size, seed=10))  # Nothing reads this one.
    with load(gpu, builder) as program:
        assert gpu.machine.calls[gpu.name("MemcpyHtoDAsync")] == 7
        assert (gpu.machine.used // (4 * size), gpu.machine.peak // (4 * size)) == (7, 8)
        expected = sum((floats(size, seed=seed) ** 2 for seed in range(6)), floats(size)) + floats(size, seed=9)
        assert_array_equal(program(floats(size)), expected)


def test_offsets_strided_inputs_and_several_outputs(gpu):
    builder = Builder()
    x, y = builder.input("x", 8), builder.input("y", 3)
    builder.launch(ADD, [replace(x, offset=5, shape=(3,)), y], builder.output("sum", 3))
    builder.launch(SQUARE, [x], builder.output("square", 2, 4))
    x, y = floats(16)[::2], floats(3).astype(">f4")
    with load(gpu, builder) as program:
        total, square = program(y=y, x=x)
    assert_array_equal(total, x[5:] + y)
    assert_array_equal(square, (x * x).reshape(2, 4))


def test_the_first_fault_is_raised_as_on_the_cpu_and_the_program_goes_on(gpu):
    bad = np.array([1, 10, 2]), floats(3)
    with pytest.raises(IndexError) as on_cpu:
        embedder().program()(*bad)
    with load(gpu, embedder()) as program, load(gpu, embedder(combine=replace(ADD, name="refuse"))) as refusing:
        for each in (program, refusing):
            with pytest.raises(IndexError) as on_gpu:
                each(*bad)
            assert repr(on_gpu.value) == repr(on_cpu.value)
        assert_right(program, 3)
        with pytest.raises(errors.KernelCheckError, match=r"a check failed in aten\.add"):
            refusing(*embedder_inputs(3))


def test_a_fault_at_load_is_explained(gpu):
    builder = Builder()
    table, ids = builder.weight(floats(10)), builder.weight(np.array([3, 11]))
    rows = builder.launch(LOOK_UP, [table, ids], builder.buffer(Space.CONSTANT, 2), "load")
    builder.launch(ADD, [rows, builder.input("x", 2)], builder.output("y", 2))
    with pytest.raises(IndexError, match=r"aten\.embedding") as kept:
        load(gpu, builder)
    assert kept.value
    assert not gpu.machine.held()


@pytest.mark.parametrize(("name", "call"), [("garbage", "ModuleLoadData"), ("nameless", "ModuleGetFunction")])
def test_code_that_the_driver_refuses_is_named(gpu, name, call):
    with pytest.raises(errors.LoadError, match=f"kernel {name} cannot be loaded: {gpu.name(call)} failed"):
        load(gpu, embedder(combine=replace(ADD, name=name)))


def test_each_launch_is_timed_in_its_place_and_one_without_blocks_takes_no_time(gpu):
    def by_size(address, chip):
        image = kernels.by_hand(address, chip)
        return replace(image, run=lambda *launch: image.run(*launch) * launch[2])

    gpu.machine.images = by_size
    builder = Builder(*SIZED)
    for name, size in (("a", 3), ("b", N), ("c", 50)):
        builder.launch(SQUARE, [builder.input(name, size)], builder.output(name.upper(), size))
    with load(gpu, builder) as program:
        for n in (7, 0, 200):
            arrays = floats(3), floats(n), floats(50)
            expected = [size * kernels.KERNEL_MS / 1000 for size in (3, n, 50)]
            assert program.time_launches(*arrays) == pytest.approx(expected)
            assert_array_equal(program(*arrays)[1], floats(n) ** 2)
    with load(gpu, adder(N, dimensions=SIZED)) as program:
        assert program.time_launches(floats(0), floats(0)) == [0]


def test_a_launch_s_time_leaves_out_the_wait_for_the_host(gpu):
    gpu.machine.issue_ms = 4 * kernels.KERNEL_MS
    with load(gpu, embedder()) as program:
        assert program.time_launches(*embedder_inputs(5)) == pytest.approx([kernels.KERNEL_MS / 1000] * 3)


def test_timing_names_a_fault_and_a_refused_call_and_leaves_no_event(gpu):
    ids, x = embedder_inputs(5)
    with load(gpu, embedder()) as program:
        with pytest.raises(IndexError):
            program.time_launches(ids + 10, x)
        program.time_launches(ids, x)
        before = gpu.machine.calls.copy()
        program.time_launches(ids, x)
        made = gpu.machine.calls - before
        for role in ("EventCreate", "EventRecord", "EventElapsedTime", "GraphLaunch", "LaunchKernel"):
            for after in range(made[gpu.name(role)]):
                gpu.machine.fail(gpu.name(role), machine.UNKNOWN, after)
                with pytest.raises(errors.DriverError, match=gpu.name(role)):
                    program.time_launches(ids, x)
                assert not gpu.machine.held()["event"]
        assert_right(program, 5)


def test_verify_on_a_device_times_each_kernel(gpu):
    builder, inputs = embedder(), embedder_inputs(5)
    reference = builder.reference((inputs, [embed(*inputs)]))
    parts = {"link.program": linked_for(builder, gpu.target), "import.reference": reference}
    request = Request({name: builder.blobs.put(codec.encode(part)) for name, part in parts.items()}, gpu.target, {})
    verdict = codec.decode(builder.blobs.get(verify.run(request, builder.blobs)["report"]), Verdict)
    assert verdict.status == "verified"
    assert verdict.kernel_ms == pytest.approx(dict.fromkeys(("lookup", "reverse", "add"), kernels.KERNEL_MS))


def life(gpu):
    with load(gpu, embedder(), device=1) as program:
        assert_right(program, 3)
        assert_right(program, 30)


def test_a_failure_of_any_call_at_any_moment_is_named(gpu):
    host.why_not(gpu.target)
    before = gpu.machine.calls.copy()
    life(gpu)
    made = gpu.machine.calls - before
    releases = {gpu.name(r) for r in ("Free", "ModuleUnload", "GraphDestroy", "GraphExecDestroy", "StreamDestroy")}
    releases.add("cuDevicePrimaryCtxRelease")
    switches = {"cuCtxPushCurrent", "cuCtxPopCurrent", "hipGetDevice", "hipSetDevice"}
    assert len(made) > 15
    for call, count in made.items():
        for after in range(1 if call in switches else count):
            gpu.machine.fail(call, machine.INVALID_VALUE, after)
            named = call.replace("cuGraphInstantiateWithFlags", "cuGraphInstantiate")
            with pytest.raises(
                errors.ProgramError, match=rf"{named} failed with \w+(INVALID_VALUE|InvalidValue): as the"
            ):
                life(gpu)
            # Only what the driver refused to take back may be left.
            assert gpu.machine.held().total() <= (call in releases | switches), (call, after)
            for left in (gpu.machine.things, gpu.machine.blocks, gpu.machine.starts, gpu.driver.contexts):
                left.clear()
            gpu.driver.number = 0


def test_a_call_works_after_one_that_the_driver_refused(gpu):
    with load(gpu, embedder()) as program:
        for step, role in enumerate(("Alloc", "Memset", "GraphCreate", "GraphAddKernelNode", "GraphLaunch"), 1):
            gpu.machine.fail(gpu.name(role), machine.UNKNOWN)
            with pytest.raises(errors.DriverError, match=gpu.name(role)):
                program(*embedder_inputs(3**step))
            assert_right(program, 3**step)


def test_a_fault_on_the_device_is_not_hidden_by_the_errors_of_closing(gpu):
    with (
        pytest.raises(
            RuntimeError, match=r"StreamSynchronize failed with \w+(ILLEGAL_ADDRESS|IllegalAddress)"
        ) as raised,
        load(gpu, embedder(combine=replace(ADD, name="crash"))) as program,
    ):
        program(*embedder_inputs(3))
    assert raised.value.__context__ is None


def test_a_full_device_refuses_a_call_and_keeps_nothing_of_it(gpu):
    gpu.machine.capacity = 12_100
    with load(gpu, adder(N, dimensions=SIZED)) as program:
        program(floats(900), floats(900))
        with pytest.raises(MemoryError, match=f"n = 1200 is too large: {gpu.name('Alloc')} failed"):
            program(floats(1200), floats(1200))
        assert gpu.machine.used == 0
        for n in (900, 1000):  # The second fits only without room to spare.
            assert_array_equal(program(floats(n), floats(n)), 2 * floats(n))
    gpu.machine.capacity = 10
    with pytest.raises(MemoryError):
        load(gpu, embedder())


def test_a_grid_beyond_the_vendor_s_limit_is_refused_before_any_work(gpu):
    n = {"cuda": 1 << 31, "rocm": 1 << 26}[gpu.target.kind]
    huge = np.broadcast_to(np.float32(0), n)
    with load(gpu, adder(N, dimensions=SIZED)) as program, pytest.raises(MemoryError, match=f"limit is {n - 1:,}"):
        program(huge, huge)


def test_threads_share_programs_on_two_devices(gpu):
    sys.setswitchinterval(1e-5)
    with load(gpu, embedder()) as one, load(gpu, embedder(), device=1) as other, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda seed: assert_right((one, other)[seed % 2], 1 + seed * 7 % 40, seed), range(120)))


def test_close_waits_for_the_call_in_progress(gpu):
    program = load(gpu, embedder())
    closer = threading.Thread(target=program.close)
    replay = gpu.machine.replay

    def meanwhile(*arguments):
        closer.start()
        closer.join(0.1)
        assert closer.is_alive()
        replay(*arguments)

    gpu.machine.replay = meanwhile
    assert_right(program, 4)
    closer.join()
    assert not gpu.machine.held()
    with pytest.raises(errors.ClosedError):
        program(*embedder_inputs(4))
    program.close()


def test_dropping_a_program_releases_it_without_a_collection(gpu):
    gc.disable()
    program = load(gpu, embedder())
    assert_right(program, 4)
    del program
    assert not gpu.machine.held()


def test_a_forked_child_is_refused_and_leaves_the_device_alone(gpu):
    with load(gpu, embedder()) as program:
        if not (child := os.fork()):
            before, refused = gpu.machine.calls.copy(), False
            try:
                program(*embedder_inputs(3))
            except errors.ProgramError as error:
                refused = "does not survive a fork" in str(error)
                program.close()
            finally:
                os._exit(not (refused and gpu.machine.calls == before))
        assert os.waitpid(child, 0)[1] == 0
        assert_right(program, 3)


def test_the_first_card_that_fits_is_taken(gpu):
    other, fitting, driver = {"cuda": ("sm_75", "sm_89", "CUDA 13.2"), "rocm": ("gfx908", "gfx90a", "HIP 7.1.25424")}[
        gpu.target.kind
    ]
    gpu.machine.chips = [other, fitting]
    assert host.why_not(gpu.target) is None
    assert host.describe_for(gpu.target) == f"Fake 1 ({fitting}), {driver}"
    assert not gpu.machine.held()
    with load(gpu, embedder()) as program:
        assert_right(program, 3)
        assert {thing.device for thing in gpu.machine.things.values()} == {1}
    with pytest.raises(
        errors.LoadError, match=rf"built for {gpu.target.chip}, and on this machine GPU 0 is .*{other}\)$"
    ):
        load(gpu, embedder(), device=0)
    with pytest.raises(errors.LoadError, match=r"no \w+ GPU 2: it has 2"):
        load(gpu, embedder(), device=2)


def test_cards_of_other_chips_are_listed(gpu):
    gpu.machine.chips = {"cuda": ["sm_90", "sm_120"], "rocm": ["gfx942", "gfx90c"]}[gpu.target.kind]
    assert host.why_not(gpu.target).endswith("GPU 0 is Fake 0 ({}), GPU 1 is Fake 1 ({})".format(*gpu.machine.chips))
    assert host.describe_for(gpu.target) == host.SIMULATOR


def test_a_driver_without_a_device(gpu):
    gpu.machine.chips = []
    assert host.why_not(gpu.target).endswith("driver, but no GPU is visible to it")


def test_a_driver_that_does_not_start(gpu):
    call = {"cuda": "cuInit", "rocm": "hipGetDeviceCount"}[gpu.target.kind]
    gpu.machine.fail(call, machine.UNKNOWN)
    assert f"does not start: {call} failed with" in host.why_not(gpu.target)


def test_missing_bindings_are_named_with_their_extra(gpu):
    sys.modules[f"{gpu.target.kind}.bindings"] = None
    assert f"-m pip install '{gpu.target.kind}-bindings" in host.why_not(gpu.target)


def test_without_a_driver_library_no_bindings_are_imported(tmp_path):
    script = """
import ctypes, sys
from dawn_dist.plan.binaries import Target
from dawn_dist.runtime import host

def absent(name):
    raise OSError(name)

ctypes.CDLL, sys.modules["rocm_sdk"] = absent, None
for target in Target("cuda", "", "sm_80"), Target("rocm", "", "gfx90a"):
    print(host.why_not(target), "/", host.describe_for(target))
assert not {"cuda.bindings", "rocm.bindings", "llvmlite"} & sys.modules.keys()
"""
    environment = os.environ | {"ROCM_PATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=environment).splitlines() == [
        "this machine has no NVIDIA driver (libcuda.so.1 is not found) / the simulator",
        "this machine has no AMD driver (libamdhip64.so is not found) / the simulator",
    ]


@pytest.mark.parametrize(
    ("on_gpu", "options", "message"),
    [
        (False, {"device": 0}, "is for a CPU"),
        (False, {"outputs_on_device": True}, "is for a CPU"),
        (True, {"device": -1}, "a GPU's number"),
        (True, {"device": "cuda:0"}, "a GPU's number"),
        (True, {"driver": mock.sentinel.driver, "device": 0}, "given its driver"),
    ],
)
def test_options_that_make_no_sense_are_refused(on_gpu, options, message):
    builder = adder(2)
    linked = linked_for(builder, CHIPS["cuda:sm_80"].target) if on_gpu else builder.link()
    with pytest.raises(UsageError, match=message):
        Program(linked, builder.blobs.get, **options)


def test_a_gpu_kernel_without_its_block_size_is_refused():
    builder = adder(2)
    with pytest.raises(errors.LoadError, match="how many threads a block has"):
        Program(replace(builder.link(), target=CHIPS["cuda:sm_80"].target), builder.blobs.get)
