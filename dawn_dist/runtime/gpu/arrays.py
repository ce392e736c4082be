"""Arrays that stay on the GPU: inputs that other libraries lend, and outputs that a program lends to them."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dawn_dist.plan.model import TensorSpec
from dawn_dist.runtime import kv_caches
from dawn_dist.runtime.errors import InputShapeError, InputTypeError
from dawn_dist.runtime.gpu import dlpack
from dawn_dist.runtime.gpu.driver import Driver
from dawn_dist.runtime.gpu.hardware import Hardware
from dawn_dist.runtime.gpu.resources import Resources
from dawn_dist.runtime.inputs import Input, dense
from dawn_dist.runtime.kv_caches import Cache
from dawn_dist.runtime.layout import Form
from dawn_dist.runtime.tensors import Array

# With `y = program(x)` in a loop, two blocks take turns.
_SPARE = 2


@dataclass
class _Block:
    address: int
    nbytes: int
    shared: bool = False
    """Another library has had it, and may have work for it in its own streams even after it lets go."""


class Loan:
    """A block that its lender takes back when this object is dropped."""

    def __init__(self, block: _Block) -> None:
        self.block, self.address, self.nbytes = block, block.address, block.nbytes


class DeviceArray:
    """An output on the GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy.

    It stays valid after its program is closed, and its memory lasts until the last array made from it is gone.
    """

    def __init__(self, resources: Resources, hardware: Hardware | None, memory: Loan | Cache[Loan], form: Form) -> None:
        """Without `hardware`, it is in the simulator."""
        self.shape, self.dtype = form.shape, form.dtype
        self._resources, self._hardware = resources, hardware
        self._cache = memory if isinstance(memory, Cache) else None
        self._loan = memory.allocation if isinstance(memory, Cache) else memory
        self._block = self._loan.block

    def numpy(self) -> Array:
        """A copy on the host."""
        with self._resources.held(even_closed=True) as driver:
            if self._hardware and self._block.shared:
                self._hardware.synchronize_all()
            return self._downloaded(driver)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("the array is on a GPU; copy it to the host with .numpy()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _place(self._hardware)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """`stream` has nothing to wait for: the call that made the array has ended."""
        here = self.__dlpack_device__()
        wanted = here if dl_device is None else tuple(dl_device)
        if wanted == (dlpack.CPU, 0) and copy is not False:
            return self.numpy().__dlpack__(max_version=max_version)
        if wanted != here or copy:
            raise BufferError(
                f"the array is on {dlpack.describe(here)}, and can only be shared there or copied to the host"
            )
        if reason := _why_not_share(self._hardware):
            raise BufferError(reason)
        self._block.shared = True
        return dlpack.lend(self._view(), max_version, read_only=bool(self._cache and self._cache.read_only))

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on {dlpack.describe(self.__dlpack_device__())}>"

    def _view(self) -> dlpack.DeviceView:
        strides = self._cache.strides if self._cache else None
        return dlpack.DeviceView(
            self._block.address, self.__dlpack_device__(), self.dtype.name, self.shape, strides, self
        )

    def _downloaded(self, driver: Driver) -> Array:
        array = np.empty(self.shape, self.dtype)
        if array.size:
            driver.download(array, self._block.address)
            driver.synchronize()
        return kv_caches.arranged(array, self.shape, self._cache.axis) if self._cache else array


class Lender:
    """Makes the arrays of one output. A driver's allocation is slow, and its release waits for the device."""

    def __init__(self, resources: Resources, hardware: Hardware | None) -> None:
        self._resources, self._hardware = resources, hardware
        self._spare: list[_Block] = []

    def copy(self, source: int, form: Form) -> DeviceArray:
        """For use under the resources' lock, like `extend`."""
        loan = self._lend(form.nbytes)
        if form.nbytes:
            self._resources.driver.copy(loan.address, source, form.nbytes)
        return DeviceArray(self._resources, self._hardware, loan, form)

    def extend(self, old: Cache[Loan] | None, form: Form, axis: int, *, was_empty: bool) -> tuple[DeviceArray, int]:
        """An array for launches to write into, and its address."""
        new = kv_caches.extended(old, form, axis, self._lend, self._resources.driver.copy, was_empty=was_empty)
        return DeviceArray(self._resources, self._hardware, new, form), new.allocation.address

    def _lend(self, nbytes: int) -> Loan:
        # A small result that the caller keeps must not pin a much larger block.
        if block := next((b for b in self._spare if nbytes <= b.nbytes <= 2 * nbytes), None):
            self._resources.settle()
            self._spare.remove(block)
            block.shared = False
        else:
            block = _Block(self._resources.allocate(nbytes), nbytes)
        self._resources.lend(block.address)
        loan = Loan(block)
        weakref.finalize(loan, self._resources.soon, partial(self._take_back, block)).atexit = False
        return loan

    def _take_back(self, block: _Block) -> None:
        wait = self._hardware.synchronize_all if self._hardware and block.shared else None
        self._resources.take_back(block.address, wait)
        if not self._resources.closed:
            self._spare.append(block)
            if len(self._spare) > _SPARE:
                self._resources.free(self._spare.pop(0).address)


def cache_of(value: Input, axis: int) -> Cache[Loan] | None:
    """If a call left the input as a cache that grows along `axis`."""
    owner = value.owner if isinstance(value, dlpack.DeviceView) else None
    cache = owner._cache if isinstance(owner, DeviceArray) else None
    return cache if cache and cache.axis == axis else None


def copy_in(driver: Driver, address: int, value: Input, nbytes: int) -> None:
    """Leaves the input there in row-major order."""
    if not nbytes:
        return
    if not isinstance(value, dlpack.DeviceView):
        driver.upload(address, dense(value))
    elif isinstance(value.owner, DeviceArray) and not value.is_dense:
        # A cache, given where none is expected. The program has no kernel that could reorder it.
        driver.upload(address, dense(value.owner._downloaded(driver)))
    else:
        driver.copy(address, value.address, nbytes)


def is_output_of(resources: Resources, value: object) -> bool:
    return isinstance(value, DeviceArray) and value._resources is resources


def borrow(hardware: Hardware | None, spec: TensorSpec, value: Any, place: tuple[int, int]) -> dlpack.DeviceView:
    """A checked view of an input that says it is at `place`, good for work given to the stream from now on."""
    here = _place(hardware)

    def check(kind: int, number: int) -> None:
        if (dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, number) != here:
            there = dlpack.describe((kind, number))
            raise InputTypeError(f"input {spec.name!r} is on {there}, but the program runs on {dlpack.describe(here)}")

    # Before the producer is given a stream that would mean nothing to it.
    check(*place)
    if isinstance(value, DeviceArray):
        view = value._view()
        if hardware and value._block.shared:
            hardware.synchronize_all()
    else:
        try:
            if (reason := _why_not_share(hardware)) or not hardware:
                raise BufferError(reason)
            # PyTorch takes several times as long to order two streams as the driver does.
            theirs = dlpack.work_stream(value, place)
            view = dlpack.borrow(value, hardware.stream if theirs is None else dlpack.NO_STREAM)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputTypeError(f"input {spec.name!r} cannot be read through DLPack: {error}") from None
        check(*view.place)
        if theirs is not None:
            hardware.follow(theirs)
    if view.type_name != spec.dtype.long_name:
        raise InputTypeError(
            f"input {spec.name!r} has type {view.type_name}, but the program takes {spec.dtype.long_name}"
        )
    if not (view.is_dense or isinstance(value, DeviceArray)):
        raise InputShapeError(
            f"input {spec.name!r} has shape {view.shape} and strides {view.strides}, but an array on a GPU must be "
            "row-major without gaps; copy it first, as with .contiguous()"
        )
    return view


def _place(hardware: Hardware | None) -> tuple[int, int]:
    return (hardware.dlpack_type, hardware.card.number) if hardware else (dlpack.SIMULATED, 0)


def _why_not_share(hardware: Hardware | None) -> str | None:
    return hardware.why_not_share() if hardware else "no other library can use the simulator's memory"
