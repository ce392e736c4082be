"""DLPack in and out, on the fake driver. The capsules are made and read by numpy and PyTorch."""

import ctypes
import gc
import os
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dawn_dist.plan.model import Dimension, DType
from dawn_dist.runtime import errors
from dawn_dist.runtime.gpu import dlpack
from tests.runtime.fake_driver.machine import UNKNOWN, Stream, Work
from tests.runtime.gpu_programs import Consumer, Foreign, dlpack_type, load
from tests.runtime.programs import N, adder, embed, embedder, embedder_inputs, floats

X, Y = floats(2, 3), floats(2, 3, seed=1)


class OnHost:
    def __init__(self, array, kind):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (kind, 0)


@pytest.mark.parametrize("kind", [1, 3], ids=["plain", "pinned"])
def test_host_arrays_are_uploaded(gpu, kind):
    with load(gpu, adder(2, 3)) as program:
        assert_array_equal(program(OnHost(X, kind), OnHost(np.asfortranarray(Y), kind)), X + Y)


@pytest.mark.parametrize("old", [False, True], ids=["1.0", "0.8"])
def test_a_device_array_is_read_in_the_stream_that_its_producer_was_given(gpu, old):
    with load(gpu, embedder(), device=1) as program:
        uploads = gpu.machine.calls[gpu.name("MemcpyHtoDAsync")]
        for n in (6, 0, 50):
            inputs = embedder_inputs(n)
            ids, x = Foreign(gpu, inputs[0], 1, old=old), Foreign(gpu, inputs[1], 1, old=old, skip=4)
            assert_array_equal(program(ids, x), embed(*inputs))
            assert len(ids.streams) == 1
        assert gpu.machine.calls[gpu.name("MemcpyHtoDAsync")] == uploads


def test_a_producer_is_asked_on_the_program_s_device(gpu):
    array, current = Foreign(gpu, X, 1), []
    lend = array.__dlpack__
    array.__dlpack__ = lambda **options: current.append(gpu.driver.device) or lend(**options)
    with load(gpu, adder(2, 3), device=1) as program:
        assert_array_equal(program(array, Y), X + Y)
    assert current == [1]
    del array.__dlpack__


def test_a_producer_that_names_its_stream_is_waited_for_through_an_event(gpu):
    theirs = gpu.machine.create("stream", 0, Stream())

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
    def current_work_stream(kind, number, out):
        out[0] = theirs
        return (kind, number) != (dlpack_type(gpu), 0)

    table = (ctypes.c_uint64 * 7)(1 | 3 << 32, *[0] * 5, ctypes.cast(current_work_stream, ctypes.c_void_p).value)
    name = ctypes.create_string_buffer(b"dlpack_exchange_api")
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

    class Modern(Foreign):
        __dlpack_c_exchange_api__ = capsule(table, name, None)

        def __dlpack__(self, *, stream, **newer):
            assert stream == -1
            return super().__dlpack__(stream=theirs, **newer)

    with load(gpu, adder(2, 3)) as program:
        assert_array_equal(program(Modern(gpu, X), Modern(gpu, Y)), X + Y)
    gpu.machine.destroy("stream", theirs, 0)


def test_pytorch_s_exchange_api_is_read():
    import torch

    assert dlpack.work_stream(torch.ones(1), (dlpack.CPU, 0)) == 0
    assert dlpack.work_stream(X, (dlpack.CPU, 0)) is None


@pytest.mark.parametrize("gpu", ["rocm:gfx90a"], indirect=True)
def test_the_hip_that_is_loaded_is_used_whatever_else_is_installed(gpu, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so").write_text("another release")
    os.environ["ROCM_PATH"] = str(tmp_path)
    with load(gpu, adder(2, 3)) as program:
        assert_array_equal(program(Foreign(gpu, X), Y), X + Y)


def test_a_producer_gets_its_array_back_even_from_a_call_that_fails(gpu):
    with load(gpu, adder(2, 3)) as program:
        for fails in (False, True):
            array = X.copy()
            lent = weakref.ref(array)
            if fails:
                gpu.machine.fail(gpu.name("GraphLaunch"), UNKNOWN)
                with pytest.raises(errors.DriverError):
                    program(Y, Foreign(gpu, array))
            else:
                program(Y, Foreign(gpu, array))
            del array
            gc.collect()
            assert lent() is None


def test_wrong_device_arrays_are_explained(gpu):
    elsewhere, alien, broken = Foreign(gpu, X, 1), Foreign(gpu, X), Foreign(gpu, X)
    alien.place = (12 - dlpack_type(gpu), 0)
    broken.__dlpack__ = lambda **_: "no capsule"
    cases = [
        (Foreign(gpu, X.astype(np.float16)), TypeError, "'x' has type float16, but the program takes float32"),
        (Foreign(gpu, X.T.copy()), ValueError, r"'x' has shape \(3, 2\), but the program takes \(2, 3\)"),
        (Foreign(gpu, np.asfortranarray(X)), ValueError, r"strides \(1, 2\), but .* row-major"),
        (Foreign(gpu, floats(2, 4)[:, :3]), ValueError, r"strides \(4, 1\)"),
        (elsewhere, TypeError, r"'x' is on \w+ GPU 1, but the program runs on \w+ GPU 0"),
        (alien, TypeError, "(AMD .* NVIDIA|NVIDIA .* AMD)"),
        (broken, TypeError, "cannot be read through DLPack: __dlpack__ did not return"),
    ]
    with load(gpu, adder(2, 3)) as program:
        for array, kind, message in cases:
            with pytest.raises(kind, match=message):
                program(array, Y)
        assert elsewhere.streams == alien.streams == []
        with pytest.raises(TypeError, match=r"'x' is on \w+ GPU 1, but the program runs on the host"):
            adder(2, 3).program()(elsewhere, Y)
        assert_array_equal(program(X, Y), X + Y)
    with pytest.raises(errors.ClosedError):
        program(elsewhere, Y)


def test_outputs_stay_on_the_device_and_feed_the_next_call(gpu):
    with load(gpu, adder(2, 3), outputs_on_device=True) as program:
        total, expected = X, X
        for step in range(10):
            total, expected = program(total, Y), expected + Y
            if step == 2:
                allocations = gpu.machine.calls[gpu.name("Alloc")]
        assert gpu.machine.calls[gpu.name("Alloc")] == allocations
        assert not gpu.machine.calls[gpu.name("Synchronize")]
        assert (total.shape, total.dtype, total.__dlpack_device__()) == ((2, 3), np.float32, (dlpack_type(gpu), 0))
        assert_array_equal(total.numpy(), expected)
        assert_array_equal(np.from_dlpack(total, device="cpu"), expected)
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            np.asarray(total)
        for request in ({"copy": True}, {"dl_device": (1, 0), "copy": False}, {"dl_device": (dlpack_type(gpu), 1)}):
            with pytest.raises(BufferError):
                total.__dlpack__(**request)


@pytest.mark.parametrize("old", [False, True], ids=["1.0", "0.8"])
def test_a_consumer_holds_an_output_beyond_later_calls_and_close(gpu, old):
    with load(gpu, adder(2, 3), outputs_on_device=True, device=1) as program:
        taken, kept = np.from_dlpack(Consumer(gpu, program(X, Y), old)), program(X, X)
        program(Y, Y).__dlpack__()  # A capsule that nobody consumes.
        for _ in range(4):
            program(Y, Y)
    assert_array_equal(taken, X + Y)
    assert_array_equal(kept.numpy(), X + X)
    assert gpu.machine.held()["memory"] == 2
    del kept
    assert gpu.machine.held()["memory"] == 1


@pytest.mark.parametrize("then", ["call", "close"])
def test_memory_is_not_touched_while_a_consumer_s_stream_still_reads_it(gpu, then):
    machine, seen = gpu.machine, []
    stream = machine.create("stream", 0, Stream())
    with load(gpu, adder(2, 3), outputs_on_device=True) as program:
        consumer = Consumer(gpu, program(X, Y))
        np.from_dlpack(consumer)
        address = consumer.address
        machine.submit(stream, 0, Work(lambda: seen.append(machine.memory(address, X.nbytes).tobytes()), (address,)))
        if then == "call":
            assert_array_equal(program(Y, Y).numpy(), Y + Y)
    assert seen == [(X + Y).tobytes()]
    machine.destroy("stream", stream, 0)


def test_outputs_of_many_sizes_are_dropped_in_any_thread(gpu):
    sys.setswitchinterval(1e-5)
    gc.set_threshold(20)
    with load(gpu, adder(N, dimensions=[Dimension("n", 4, minimum=0)]), outputs_on_device=True) as program:

        def call(seed):
            x = floats(seed * 11 % 70, seed=seed)
            cycle = [np.from_dlpack(Consumer(gpu, program(Foreign(gpu, x), x)))]
            cycle.append(cycle)
            assert_array_equal(cycle[0], x + x)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call, range(100)))
        gc.collect()
        assert gpu.machine.held()["memory"] <= 5 + 2  # The workspace, and the spare blocks.


def test_a_failed_call_lends_nothing(gpu):
    with load(gpu, embedder(), outputs_on_device=True) as program, pytest.raises(IndexError) as kept:
        program(np.array([99]), floats(1))
    assert kept.value
    assert not gpu.machine.held()


def test_a_second_copy_of_hip_is_given_no_stream(gpu, tmp_path):
    ctypes.CDLL(shutil.copy(gpu.folder / "lib/libamdhip64.so", tmp_path / "libamdhip64.so.6"))
    array = Foreign(gpu, X)
    with load(gpu, adder(2, 3)) as program:
        if gpu.target.kind == "cuda":
            assert_array_equal(program(array, Y), X + Y)
        else:
            with pytest.raises(TypeError, match="more than one copy of HIP"):
                program(array, Y)
            assert not array.streams


@pytest.mark.parametrize("dtype", DType)
def test_pytorch_s_capsules_are_read(dtype):
    import torch

    class Producer:
        def __dlpack__(self, stream, **newer):
            return tensor.__dlpack__(**newer)

    tensor = torch.zeros(4, 1, 6, dtype=getattr(torch, dtype.long_name))[1:, :, ::2]
    view = dlpack.borrow(Producer(), 0)
    assert (view.address, view.type_name, view.shape) == (tensor.data_ptr(), dtype.long_name, (3, 1, 3))
    assert not view.is_dense
    tensor = tensor.contiguous().permute(1, 0, 2)
    assert dlpack.borrow(Producer(), 0).is_dense


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("name", ["bool", "int64", "float16"])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_pytorch_reads_our_capsules_and_releases_their_owner(shape, name, version):
    import torch

    array = np.array(floats(*shape) * 3).astype(name)
    expected, owner = array.tolist(), weakref.ref(array)
    tensor = torch.from_dlpack(
        dlpack.lend(dlpack.DeviceView(array.ctypes.data, (1, 0), name, shape, None, array), version)
    )
    del array
    assert (tensor.tolist(), tensor.shape, tensor.dtype) == (expected, shape, getattr(torch, name))
    assert owner() is not None or not tensor.numel()
    del tensor
    assert owner() is None
