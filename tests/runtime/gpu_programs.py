"""The hand-made plans of `programs` for a GPU, whose kernels the fake driver runs in numpy, and arrays on that GPU."""

import ctypes

import numpy as np

from dawn_dist.plan import codec
from dawn_dist.plan.binaries import GpuReport, KernelReport
from dawn_dist.plan.program import VERSION, Linked, LinkedKernel
from dawn_dist.runtime.program import Program
from tests.runtime.fake_driver.kernels import THREADS
from tests.runtime.fake_driver.machine import Work
from tests.runtime.programs import OPS, S0

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def linked_for(builder, target):
    kernels = {
        name: LinkedKernel(
            builder.blobs.put(name.encode() + b"\0"),
            KernelReport(S0, S0 * source.scratch, "by hand", False, 0, 0, GpuReport(THREADS, 0, 0, 1.0)),
        )
        for name, source in builder.sources.items()
    }
    ops = builder.blobs.put(codec.encode(OPS))
    return Linked(VERSION, target, builder.plan(), kernels, None, tuple(builder.weights), ops)


def load(gpu, builder, **options):
    return Program(linked_for(builder, gpu.target), builder.blobs.get, **options)


def header(capsule, versioned):
    """The first words of a capsule's `DLTensor`: its data, then its type of device and the device's number."""
    start = _pointer(capsule, b"dltensor_versioned") + 32 if versioned else _pointer(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(start), (ctypes.c_int32 * 2).from_address(start + 8)


def dlpack_type(gpu):
    return {"cuda": 2, "rocm": 10}[gpu.target.kind]


class Foreign:
    """Another library's array on the GPU, whose values arrive only in the stream that is told to wait for them.

    Its capsules are those of a host array (numpy's or PyTorch's), pointed at the device.
    """

    def __init__(self, gpu, array, number=0, *, old=False, skip=0):
        self._machine, self._array, self._old = gpu.machine, array, old
        self.place, self.streams = (dlpack_type(gpu), number), []
        self._bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if isinstance(array, np.ndarray) else []
        with gpu.machine.lock:
            self._start = gpu.machine.allocate(skip + len(self._bytes) + 1, number)
        self._address = self._start + skip

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, *, stream, **newer):
        if self._old and newer:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)

        def arrive():
            self._machine.memory(self._address, len(self._bytes))[:] = self._bytes

        with self._machine.lock:
            self._machine.submit(stream, self.place[1], Work(arrive, (self._address,)), capturable=False)
        capsule = self._array.__dlpack__(**newer)
        data, place = header(capsule, bool(newer))
        data.value, place[:] = self._address, self.place
        return capsule

    def __del__(self):
        with self._machine.lock:
            self._machine.free(self._start, self.place[1])


class Consumer:
    """Takes a device array's capsule as another library would, and shows numpy the fake driver's memory behind it."""

    def __init__(self, gpu, array, old=False):
        self._gpu, self._array, self._old = gpu, array, old

    def __dlpack__(self, **_):
        array, self._array = self._array, None
        capsule = array.__dlpack__(stream=7) if self._old else array.__dlpack__(stream=7, max_version=(1, 1))
        data, place = header(capsule, not self._old)
        assert tuple(place) == array.__dlpack_device__()
        self.address = data.value
        data.value, place[:] = self._gpu.machine.memory(data.value, 0, place[1]).ctypes.data, (1, 0)
        return capsule
