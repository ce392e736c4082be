"""cuBLAS and rocBLAS through ctypes, as a yardstick. No program ever calls them."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from ctypes import byref, c_char_p, c_double, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dawn_dist.plan.model import DType
from dawn_dist.runtime.check.matmuls import Matmul
from dawn_dist.runtime.errors import DriverError
from dawn_dist.runtime.gpu import hip_library, vendors
from dawn_dist.runtime.gpu.hardware import Hardware

WORKSPACE = 128 << 20
"""The most that either library takes by default. Given its own, a library allocates nothing during a capture."""


class _Matrix(NamedTuple):
    """As both libraries take one: column-major."""

    address: c_void_p
    type: int
    leading: int
    stride: c_int64


class Blas(ABC):
    """A handle on the stream of `hardware`. It accumulates in float32 or wider, and never uses TF32."""

    name: ClassVar[str]
    _types: ClassVar[dict[DType, int]]
    _plain: ClassVar[int]
    _transposed: ClassVar[int]
    _create: ClassVar[str]
    _destroy: ClassVar[str]
    _explain: ClassVar[str]

    def __init__(self, library: ctypes.CDLL, hardware: Hardware) -> None:
        self._library, self._hardware, self._handle = library, hardware, c_void_p()
        self._call(self._create, byref(self._handle))

    @staticmethod
    @abstractmethod
    def candidates() -> Iterator[str]:
        """Where the library may be, best first."""

    @abstractmethod
    def configure(self, workspace: int) -> None: ...

    @abstractmethod
    def _gemm(self, dtype: DType, *arguments: object, result: _Matrix, batch: int) -> None: ...

    def multiply(self, matmul: Matmul, left: int, right: int, result: int) -> None:
        """Of dense matrices. A row-major matmul is the column-major one with its factors exchanged."""
        rows, columns, depth, kind = matmul.rows, matmul.columns, matmul.depth, self._types[matmul.dtype]
        first = _Matrix(c_void_p(right), kind, depth if matmul.right_along_depth else columns, c_int64(depth * columns))
        second = _Matrix(c_void_p(left), kind, depth if matmul.left_along_depth else rows, c_int64(rows * depth))
        scalar = c_double if matmul.dtype is DType.F64 else c_float
        self._gemm(
            matmul.dtype,
            self._transposed if matmul.right_along_depth else self._plain,
            self._plain if matmul.left_along_depth else self._transposed,
            *(columns, rows, depth, byref(scalar(1)), *first, *second, byref(scalar(0))),
            result=_Matrix(c_void_p(result), self._types[matmul.result], columns, c_int64(rows * columns)),
            batch=matmul.batch,
        )

    def close(self) -> None:
        self._call(self._destroy, self._handle)

    def _call(self, name: str, *arguments: object) -> None:
        with self._hardware.current():
            status = self._function(name)(*arguments)
        if status:
            explain = self._function(self._explain)
            explain.restype = c_char_p
            code = explain(status).decode(errors="replace")
            raise DriverError(f"{name} failed with {code}", code)

    def _function(self, name: str) -> Any:
        try:
            return self._library[name]
        except AttributeError:
            raise DriverError(f"this {self.name} has no {name}") from None


class CuBlas(Blas):
    name = "cuBLAS"
    _types: ClassVar = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.BF16: 14}
    _plain, _transposed = 0, 1
    _create, _destroy, _explain = "cublasCreate_v2", "cublasDestroy_v2", "cublasGetStatusName"
    _COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM = 68, 70, -1
    _NO_REDUCED_PRECISION_SUMS = 16

    @staticmethod
    def candidates() -> Iterator[str]:
        for name, wheel in (("libcublas.so.13", "cu13"), ("libcublas.so.12", "cublas")):
            yield name
            yield from _existing(Path(entry, "nvidia", wheel, "lib", name) for entry in sys.path)
            yield from _existing([Path("/usr/local/cuda/lib64", name)])

    def configure(self, workspace: int) -> None:
        # Setting the stream resets the workspace.
        self._call("cublasSetStream_v2", self._handle, c_void_p(self._hardware.stream))
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(workspace), c_size_t(WORKSPACE))
        self._call("cublasSetMathMode", self._handle, self._NO_REDUCED_PRECISION_SUMS)

    def _gemm(self, dtype: DType, *arguments: object, result: _Matrix, batch: int) -> None:
        compute = self._COMPUTE_64F if dtype is DType.F64 else self._COMPUTE_32F
        self._call(
            "cublasGemmStridedBatchedEx", self._handle, *arguments, *result, batch, compute, self._DEFAULT_ALGORITHM
        )


class RocBlas(Blas):
    name = "rocBLAS"
    _types: ClassVar = {DType.F16: 150, DType.F32: 151, DType.F64: 152, DType.BF16: 168}
    _plain, _transposed = 111, 112
    _create, _destroy, _explain = "rocblas_create_handle", "rocblas_destroy_handle", "rocblas_status_to_string"

    @staticmethod
    def candidates() -> Iterator[str]:
        """In the order in which HIP is found, since the two must be of one installation."""
        yield from _existing(Path(hip).with_name("librocblas.so") for hip in hip_library.loaded())
        for entry in sys.path:
            yield from _existing(sorted(Path(entry).glob("_rocm_sdk_libraries*/lib/librocblas.so*")))
        yield from _existing([vendors.rocm_folder() / "librocblas.so"])
        yield from ("librocblas.so", "librocblas.so.5", "librocblas.so.4")

    def configure(self, workspace: int) -> None:
        """A new handle's mode has no XF32, which is AMD's TF32."""
        self._call("rocblas_set_stream", self._handle, c_void_p(self._hardware.stream))
        self._call("rocblas_set_workspace", self._handle, c_void_p(workspace), c_size_t(WORKSPACE))

    def _gemm(self, dtype: DType, *arguments: object, result: _Matrix, batch: int) -> None:
        compute, algorithm, solution, flags = self._types[dtype if dtype is DType.F64 else DType.F32], 0, 0, 0
        self._call(
            "rocblas_gemm_strided_batched_ex",
            *(self._handle, *arguments, *result, *result, batch, compute, algorithm, solution, flags),
        )


LIBRARIES: dict[str, type[Blas]] = {"cuda": CuBlas, "rocm": RocBlas}


def load(kind: type[Blas]) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    problem = None
    for candidate in kind.candidates():
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            if Path(candidate).is_absolute():
                problem = problem or f"{kind.name} cannot be loaded ({error})"
    return problem or f"{kind.name} is not installed"


def _existing(paths: Iterable[Path]) -> Iterator[str]:
    return (str(path.absolute()) for path in paths if path.exists())
