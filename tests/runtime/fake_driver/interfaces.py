"""The C functions of CUDA, HIP, cuBLAS and rocBLAS that Dawn calls, on a `Machine`.

Each has the parameters of the vendor's header, in order: `p` is a pointer or a handle, `i` an int or an enum, `u` an
unsigned int, `b` an unsigned char, and `z` and `l` are unsigned and signed numbers of 64 bits.
"""

import ctypes
import struct
import threading
from ctypes import c_double, c_float, c_int, c_void_p

import numpy as np

from tests.runtime.fake_driver.machine import NO_DEVICE, NOT_FOUND, Event, Graph, RefusedError, Stream, Work, host

INVALID_DEVICE = 101
EXPLANATION = ctypes.create_string_buffer(b"as the fake driver was told to")
BLAS_MS = 0.008
"""What one of the library's products adds to the machine's clock."""


def put(address, kind, value):
    kind.from_address(address).value = value


def put_text(address, text):
    host(address, len(text) + 1)[:] = list(text.encode() + b"\0")


class Interface(threading.local):
    """Its attributes belong to the calling thread, as a current context or device does."""

    def __init__(self, machine):
        self.machine = machine
        self.contexts, self.number, self.last_error = [], 0, 0

    def count(self, out):
        if not self.machine.chips:
            raise RefusedError(NO_DEVICE)
        put(out, c_int, len(self.machine.chips))

    def chip(self, number):
        if not 0 <= number < len(self.machine.chips):
            raise RefusedError(INVALID_DEVICE)
        return self.machine.chips[number]

    def create_stream(self, out, flags):
        assert flags == 1, "the stream would wait for the default stream"
        put(out, c_void_p, self.machine.create("stream", self.device, Stream()))

    def allocate(self, out, nbytes):
        put(out, c_void_p, self.machine.allocate(nbytes, self.device))

    def load_module(self, out, image):
        put(
            out,
            c_void_p,
            self.machine.create("module", self.device, self.machine.images(image, self.chip(self.device))),
        )

    def get_function(self, out, module, name):
        if ctypes.string_at(name).decode() not in self.machine.get("module", module, self.device).exports:
            raise RefusedError(NOT_FOUND)
        put(out, c_void_p, module + 1)

    def launch(self, function, *rest):
        *geometry, shared, stream, parameters, extra = rest
        grid, block = tuple(geometry[:3]), tuple(geometry[3:])
        self.machine.launch(stream, self.device, function, grid, block, shared, parameters, extra)

    def begin_capture(self, stream, mode):
        assert mode == 2, "in this mode another thread's allocation fails"
        self.machine.begin_capture(stream, self.device)

    def end_capture(self, stream, out):
        graph, last = Graph(), []
        for work in self.machine.end_capture(stream, self.device):
            last = [graph.add(work, last)]
        put(out, c_void_p, self.machine.create("graph", self.device, graph))

    def instantiate(self, out, graph, flags):
        assert flags == 0
        works = self.machine.get("graph", graph, self.device).in_order(self.machine.reorders)
        put(out, c_void_p, self.machine.create("executable graph", self.device, works))

    def create_event(self, out, flags):
        assert flags in (0, 2)
        put(out, c_void_p, self.machine.create("event", self.device, Event(is_timed=not flags)))

    def add_node(self, out, graph, before, count, launch):
        """`launch` holds what the call to launch a kernel would be given, less the stream."""
        after = list((c_void_p * count).from_address(before)) if count else []
        work = self.machine.kernel(self.device, *launch)
        put(out, c_void_p, self.machine.get("graph", graph, self.device).add(work, after))

    def elapsed(self, out, start, end):
        begun, ended = (self.machine.get("event", event, self.device) for event in (start, end))
        assert begun.is_timed
        assert ended.is_timed
        put(out, c_float, ended.moment - begun.moment)

    def common(self):
        """By role, since most calls differ between the vendors only in name."""
        machine = self.machine

        def destroy(kind):
            return "p", lambda handle: machine.destroy(kind, handle, self.device)

        def transfer(direction):
            return "ppzp", lambda to, source, n, stream: machine.transfer(stream, self.device, to, source, n, direction)

        return {
            "StreamCreate": ("pu", self.create_stream),
            "StreamDestroy": destroy("stream"),
            "StreamSynchronize": ("p", lambda stream: machine.wait(stream, self.device)),
            "Synchronize": ("", lambda: machine.wait_for_all(self.device)),
            "Alloc": ("pz", self.allocate),
            "Free": ("p", lambda address: machine.free(address, self.device)),
            "ModuleLoadData": ("pp", self.load_module),
            "ModuleUnload": destroy("module"),
            "ModuleGetFunction": ("ppp", self.get_function),
            "MemcpyHtoDAsync": transfer("HD"),
            "MemcpyDtoHAsync": transfer("DH"),
            "MemcpyDtoDAsync": transfer("DD"),
            "Memset": (self.memset, lambda at, value, n, stream: machine.fill(stream, self.device, at, value, n)),
            "LaunchKernel": ("puuuuuuuppp", self.launch),
            "StreamBeginCapture": ("pi", self.begin_capture),
            "StreamEndCapture": ("pp", self.end_capture),
            "GraphCreate": ("pu", lambda out, _: put(out, c_void_p, machine.create("graph", self.device, Graph()))),
            "GraphAddKernelNode": ("pppzp", lambda *node: self.add_node(*node[:4], self.read_launch(node[4]))),
            "StreamWaitEvent": ("ppu", lambda stream, event, _: machine.follow(stream, self.device, event)),
            "GraphInstantiateWithFlags": ("ppz", self.instantiate),
            "GraphDestroy": destroy("graph"),
            "GraphLaunch": ("pp", lambda executable, stream: machine.replay(stream, self.device, executable)),
            "GraphExecDestroy": destroy("executable graph"),
            "EventCreate": ("pu", self.create_event),
            "EventRecord": ("pp", lambda event, stream: machine.record(stream, self.device, event)),
            "EventElapsedTime": ("ppp", self.elapsed),
            "EventDestroy": destroy("event"),
        }

    def name(self, role):
        return self.prefix + self.renamed.get(role, role)

    def functions(self):
        return {self.name(role): function for role, function in self.common().items()} | self.own()


class Cuda(Interface):
    library, prefix, memset = "libcuda.so.1", "cu", "pbzp"
    renamed = {"Synchronize": "CtxSynchronize", "Alloc": "MemAlloc", "Free": "MemFree", "Memset": "MemsetD8Async"}  # noqa: RUF012
    CONTEXT = 0xC000

    @property
    def device(self):
        assert self.contexts, "no context is current"
        assert self._retained(self.contexts[-1]), "the current context has been released"
        return self.contexts[-1]

    def _retained(self, number):
        return [h for h, thing in self.machine.things.items() if (thing.kind, thing.device) == ("context", number)]

    def initialise(self, flags):
        assert flags == 0
        if not self.machine.chips:
            raise RefusedError(NO_DEVICE)

    def attribute(self, out, which, number):
        major, minor = divmod(int(self.chip(number).removeprefix("sm_")), 10)
        put(out, c_int, {75: major, 76: minor}[which])

    def retain(self, out, number):
        self.chip(number)
        self.machine.create("context", number)
        put(out, c_void_p, self.CONTEXT + number)

    def pop(self, out):
        put(out, c_void_p, self.CONTEXT + self.contexts.pop())

    def read_launch(self, address):
        function, *geometry, shared, parameters, extra = struct.unpack("P7IPP", ctypes.string_at(address, 56))
        return function, tuple(geometry[:3]), tuple(geometry[3:]), shared, parameters, extra or None

    def allow_shared(self, function, attribute, nbytes):
        assert attribute == 8
        self.machine.shared_limits[function] = nbytes

    def add_edges(self, graph, sources, targets, data, count):
        """Only programmatic ones, which leave the waiting to the later kernel."""
        assert self.machine.version >= 12030, "this driver has no edge data"
        assert ctypes.string_at(data, 8 * count) == bytes([1, 0, 1, 0, 0, 0, 0, 0]) * count
        nodes = self.machine.get("graph", graph, self.device).nodes
        for source, target in zip(*((c_void_p * count).from_address(at) for at in (sources, targets)), strict=True):
            nodes[target][1].append(source)

    def encode_map(
        self, out, element, rank, address, shape, strides, box, steps, interleave, swizzle, _promotion, fill
    ):
        """The map holds what it was given, from the innermost axis. Its second word is left for the driver's flags."""
        assert (out % 64, interleave, fill) == (0, 0, 0)
        assert list((ctypes.c_uint32 * rank).from_address(steps)) == [1] * rank
        lists = (
            ctypes.string_at(shape, 8 * rank),
            ctypes.string_at(strides, 8 * rank - 8),
            ctypes.string_at(box, 4 * rank),
        )
        ctypes.memmove(
            out, (struct.pack("<2Q2I", address, 0, element, swizzle) + b"".join(lists)).ljust(128, b"\0"), 128
        )

    def own(self):
        machine = self.machine
        return {
            "cuTensorMapEncodeTiled": ("piupppppiiii", self.encode_map),
            "cuFuncSetAttribute": ("pii", self.allow_shared),
            "cuGraphAddDependencies": ("ppppz", self.add_edges),
            "cuInit": ("u", self.initialise),
            "cuDriverGetVersion": ("p", lambda out: put(out, c_int, machine.version)),
            "cuDeviceGetCount": ("p", self.count),
            "cuDeviceGet": ("pi", lambda out, number: self.chip(number) and put(out, c_int, number)),
            "cuDeviceGetName": ("pii", lambda out, length, number: put_text(out, f"Fake {number}"[: length - 1])),
            "cuDeviceGetAttribute": ("pii", self.attribute),
            "cuDevicePrimaryCtxRetain": ("pi", self.retain),
            "cuDevicePrimaryCtxRelease": ("i", lambda n: machine.destroy("context", self._retained(n)[-1], n)),
            "cuCtxPushCurrent": ("p", lambda context: self.contexts.append(context - self.CONTEXT)),
            "cuCtxPopCurrent": ("p", self.pop),
            "cuGetErrorString": ("ip", lambda _, out: put(out, c_void_p, ctypes.addressof(EXPLANATION))),
        }


class Hip(Interface):
    library, prefix, memset = "libamdhip64.so", "hip", "pizp"
    renamed = {  # noqa: RUF012
        "StreamCreate": "StreamCreateWithFlags",
        "Synchronize": "DeviceSynchronize",
        "Alloc": "Malloc",
        "Memset": "MemsetAsync",
        "LaunchKernel": "ModuleLaunchKernel",
        "EventCreate": "EventCreateWithFlags",
    }
    _ARCHITECTURE = 1160
    """The offset of `gcnArchName` in the properties of HIP 6 and later. The name comes first."""

    @property
    def device(self):
        return self.number

    def choose(self, number):
        self.chip(number)
        self.number = number

    def properties(self, out, number):
        put_text(out + self._ARCHITECTURE, f"{self.chip(number)}:sramecc+:xnack-")
        put_text(out, f"Fake {number}")

    def read_launch(self, address):
        *block, extra, function, x, y, z, parameters, shared = struct.unpack("3IPP3IPI", ctypes.string_at(address, 60))
        return function, (x, y, z), tuple(block), shared, parameters, extra or None

    def take_error(self):
        error, self.last_error = self.last_error, 0
        return error

    def own(self):
        return {
            "hipGetDeviceCount": ("p", self.count),
            "hipRuntimeGetVersion": ("p", lambda out: put(out, c_int, 70125424)),
            "hipGetDevicePropertiesR0600": ("pi", self.properties),
            "hipGetDevice": ("p", lambda out: put(out, c_int, self.number)),
            "hipSetDevice": ("i", self.choose),
            "hipGetLastError": ("", self.take_error),
            "hipGetErrorString": ("i>p", lambda _: ctypes.addressof(EXPLANATION)),
        }


class Blas:
    """Multiplies as the references define it, in column-major order."""

    def __init__(self, driver):
        self.driver, self.machine = driver, driver.machine

    def create(self, out):
        put(out, c_void_p, self.machine.create("handle", self.driver.device, {}))

    def settings(self, handle):
        return self.machine.get("handle", handle, self.driver.device)

    def set_stream(self, handle, stream):
        self.settings(handle).update(stream=stream, workspace=None)

    def set_workspace(self, handle, address, nbytes):
        self.settings(handle).update(workspace=(address, nbytes))

    def multiply(self, handle, transposed, m, n, k, alpha, factors, beta, result, batch):
        settings, device = self.settings(handle), self.driver.device
        scalar = c_double if self.types[result[1]] == "float64" else c_float
        assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
        assert settings["workspace"], "the library would allocate during a capture"

        def matrix(address, kind, leading, stride, rows, columns, turned):
            rows, columns = (columns, rows) if turned else (rows, columns)
            assert leading >= rows, "a leading dimension is too small"
            dtype = np.dtype(self.types[kind])
            count = (batch - 1) * stride + (columns - 1) * leading + rows
            flat = self.machine.memory(address, count * dtype.itemsize, device).view(dtype)
            steps = np.array([stride, 1, leading]) * dtype.itemsize
            stored = np.lib.stride_tricks.as_strided(flat, (batch, rows, columns), steps)
            return stored.swapaxes(1, 2) if turned else stored

        def run():
            self.machine.memory(*settings["workspace"], device)
            a, b = matrix(*factors[:4], m, k, transposed[0]), matrix(*factors[4:], k, n, transposed[1])
            c = matrix(*result, m, n, False)
            if c.dtype.kind == "f" and m * n * k <= 1 << 18:
                c[...] = a @ b
            self.machine.clock += BLAS_MS

        self.machine.submit(settings["stream"], device, Work(run, (factors[0], factors[4], result[0]), (handle,)))

    def destroy(self, handle):
        self.machine.destroy("handle", handle, self.driver.device)


class CuBlas(Blas):
    library = "libcublas.so.13"
    types = {0: "float32", 1: "float64", 2: "float16", 14: "uint16"}  # noqa: RUF012
    _FAILED = ctypes.create_string_buffer(b"CUBLAS_STATUS_NOT_SUPPORTED")

    def gemm(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        factors, beta, result, (batch, compute, algorithm) = rest[:8], rest[8], rest[9:13], rest[13:]
        assert (compute, algorithm) == (70 if result[1] == 1 else 68, -1), "sums in lowered precision"
        assert self.settings(handle)["mode"] == 16, "TF32, or partial sums in half precision"
        self.multiply(
            handle, [{0: False, 1: True}[op] for op in (op_a, op_b)], m, n, k, alpha, factors, beta, result, batch
        )

    def functions(self):
        return {
            "cublasCreate_v2": ("p", self.create),
            "cublasDestroy_v2": ("p", self.destroy),
            "cublasSetStream_v2": ("pp", self.set_stream),
            "cublasSetWorkspace_v2": ("ppz", self.set_workspace),
            "cublasSetMathMode": ("pi", lambda handle, mode: self.settings(handle).update(mode=mode)),
            "cublasGemmStridedBatchedEx": ("piiiiip" + "piil" * 2 + "p" + "piil" + "iii", self.gemm),
            "cublasGetStatusName": ("i>p", lambda _: ctypes.addressof(self._FAILED)),
        }


class RocBlas(Blas):
    library = "librocblas.so"
    types = {150: "float16", 151: "float32", 152: "float64", 168: "uint16"}  # noqa: RUF012
    _FAILED = ctypes.create_string_buffer(b"rocblas_status_not_implemented")

    def gemm(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        factors, beta, added, result, (batch, compute, *choices) = rest[:8], rest[8], rest[9:13], rest[13:17], rest[17:]
        assert (added, compute, choices) == (result, 152 if result[1] == 152 else 151, [0, 0, 0])
        turned = [{111: False, 112: True}[op] for op in (op_a, op_b)]
        self.multiply(handle, turned, m, n, k, alpha, factors, beta, result, batch)

    def functions(self):
        return {
            "rocblas_create_handle": ("p", self.create),
            "rocblas_destroy_handle": ("p", self.destroy),
            "rocblas_set_stream": ("pp", self.set_stream),
            "rocblas_set_workspace": ("ppz", self.set_workspace),
            "rocblas_gemm_strided_batched_ex": ("piiiiip" + "piil" * 2 + "p" + "piil" * 2 + "iiiiu", self.gemm),
            "rocblas_status_to_string": ("i>p", lambda _: ctypes.addressof(self._FAILED)),
        }


DRIVERS, LIBRARIES = {"cuda": Cuda, "rocm": Hip}, {"cuda": CuBlas, "rocm": RocBlas}
