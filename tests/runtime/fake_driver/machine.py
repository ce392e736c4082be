"""A GPU that follows the rules of both vendors' references strictly, and notes every breach of them.

Work runs as late as it may, at a wait, so whatever is released or changed too early shows. Device addresses are not
the host's, each allocation has a gap after it, and no address is used twice.
"""

import bisect
import ctypes
import itertools
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_IMAGE, NOT_FOUND, ILLEGAL_ADDRESS, UNKNOWN = (
    1,
    2,
    100,
    200,
    500,
    700,
    999,
)
POISON = 0xFF
"""What fresh memory holds: NaN, or -1."""


class RefusedError(Exception):
    """An error that a driver may return to a correct caller."""


@dataclass
class Thing:
    kind: str
    device: int
    value: object = None


@dataclass
class Stream:
    pending: list = field(default_factory=list)
    captured: list | None = None


@dataclass
class Work:
    run: object
    memory: tuple = ()
    """Addresses in the allocations that it needs."""
    things: tuple = ()


@dataclass
class Event:
    is_timed: bool
    moment: float | None = None
    stream: int | None = None


class Graph:
    def __init__(self):
        self.nodes = {}
        """By handle, each one's work and the handles of those that it follows."""

    def add(self, work, after):
        assert set(after) <= self.nodes.keys()
        self.nodes[handle := 8 * (1 + len(self.nodes))] = work, after
        return handle

    def in_order(self, reordered):
        """As they were added, or else always the latest that the edges allow."""
        done = {}
        while len(done) < len(self.nodes):
            ready = (h for h, (_, after) in self.nodes.items() if h not in done and all(a in done for a in after))
            handle = max(ready) if reordered else next(ready)
            done[handle] = self.nodes[handle][0]
        return list(done.values())


def host(address, nbytes):
    assert address, "a null pointer to the host's memory"
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Machine:
    def __init__(self, chips, capacity=1 << 32):
        self.chips, self.capacity = list(chips), capacity
        self.images = None
        """Reads the image at an address, for a chip. The result has `parameters`, `threads` and `run`."""
        self.breaches, self.calls, self.lock = [], Counter(), threading.RLock()
        self.things, self.blocks, self.starts = {}, {}, []
        self.peak, self.clock, self.fault = 0, 0.0, None
        self.version, self.reorders, self.shared_limits = 13020, True, {}
        self.issue_ms, self._host_clock = 0.0, 0.0
        """What the host spends on a launch, a graph or an event. The device starts none before it has been issued."""
        self._failures, self._handles, self._next = {}, itertools.count(0x1000, 16), 0x2000_0000_0000

    def fail(self, call, code, after=0):
        """The call of that name fails once, when it has succeeded `after` more times."""
        self._failures[call, self.calls[call] + after] = code

    def enter(self, call):
        self.calls[call] += 1
        if code := self._failures.pop((call, self.calls[call] - 1), None):
            raise RefusedError(code)

    def held(self):
        return Counter(thing.kind for thing in self.things.values()) + Counter(memory=len(self.blocks))

    @property
    def used(self):
        return sum(block.size for block, _ in list(self.blocks.values()))

    def create(self, kind, device, value=None):
        handle = next(self._handles)
        self.things[handle] = Thing(kind, device, value)
        return handle

    def get(self, kind, handle, device):
        thing = self.things.get(handle)
        assert thing is not None, f"{handle} is no live {kind}"
        assert (thing.kind, thing.device) == (kind, device), f"{thing} is not a {kind} of device {device}"
        return thing.value

    def destroy(self, kind, handle, device):
        value = self.get(kind, handle, device)
        assert all(handle not in work.things for work in self._pending()), f"a {kind} is destroyed while in use"
        assert kind != "stream" or value == Stream(), "a stream is destroyed while in use"
        del self.things[handle]

    def allocate(self, nbytes, device):
        assert nbytes > 0, "an empty allocation"
        if self.used + nbytes > self.capacity:
            raise RefusedError(OUT_OF_MEMORY)
        address, self._next = self._next, self._next + (nbytes // 256 + 17) * 256
        self.blocks[address] = np.full(nbytes, POISON, np.uint8), device
        self.starts.append(address)
        self.peak = max(self.peak, self.used)
        return address

    def free(self, address, device):
        assert address in self.blocks, "a free of what is not allocated"
        block, owner = self.blocks[address]
        assert owner == device, "a free on another device"
        needed = (at for work in self._pending() for at in work.memory)
        assert not any(address <= at < address + block.size for at in needed), "memory is freed while work needs it"
        del self.blocks[address]
        self.starts.remove(address)

    def memory(self, address, nbytes, device=None):
        """The bytes there, which must all be in one live allocation."""
        with self.lock:
            assert self.starts, "nothing is allocated"
            start = self.starts[max(bisect.bisect(self.starts, address) - 1, 0)]
            block, owner = self.blocks[start]
        assert start <= address <= address + nbytes <= start + block.size, f"{nbytes} bytes are in no allocation"
        assert device in (None, owner), f"memory of device {owner} is used on device {device}"
        return block[address - start : address - start + nbytes]

    def submit(self, stream, device, work, capturable=True):
        state = self.get("stream", stream, device)
        assert capturable or state.captured is None, "this may not be captured"
        (state.pending if state.captured is None else state.captured).append(work)

    def transfer(self, stream, device, target, source, nbytes, direction):
        assert nbytes > 0, "an empty copy"

        def side(address, place):
            return host(address, nbytes) if place == "H" else self.memory(address, nbytes, device)

        def run():
            side(target, direction[1])[:] = side(source, direction[0])

        self.submit(stream, device, Work(run, (target, source)), capturable=direction == "DD")

    def fill(self, stream, device, address, value, nbytes):
        assert nbytes > 0, "an empty fill"
        self.submit(stream, device, Work(lambda: self.memory(address, nbytes, device).fill(value), (address,)))

    def launch(self, stream, device, *launch):
        work = self.kernel(device, *launch)
        self._issue(stream, device)
        self.submit(stream, device, work)

    def kernel(self, device, function, grid, block, shared, parameters, extra):
        module = function - 1
        image = self.get("module", module, device)
        assert (block, extra) == ((image.threads, 1, 1), None), "the wrong geometry"
        if image.sizes:
            return self._typed_kernel(image, module, device, grid, shared, parameters)
        assert grid[1:] == (1, 1), "the wrong geometry"
        assert shared == self.shared_limits.get(function, 0), "other dynamic shared memory than the kernel was allowed"
        assert 0 < grid[0] < 1 << 31, f"a grid of {grid[0]} blocks"
        places = (ctypes.c_void_p * image.parameters).from_address(parameters)
        arguments = [ctypes.c_int64.from_address(place).value for place in places]

        def run():
            self.get("module", module, device)
            self.clock += image.run(self, device, grid[0], arguments) or 0

        return Work(run, tuple(arguments), (module,))

    def _typed_kernel(self, image, module, device, grid, shared, parameters):
        """Copies as many bytes of each argument as the binary says, as a driver does at the launch."""
        is_cuda = self.chips[device].startswith("sm_")
        assert not is_cuda or shared <= self.shared_limits.get(module + 1, 0), "more shared memory than was allowed"
        places = (ctypes.c_void_p * image.parameters).from_address(parameters)
        arguments = [ctypes.string_at(place, size) for place, size in zip(places, image.sizes, strict=True)]
        return Work(lambda: image.run(self, device, grid, shared, arguments), (), (module,))

    def begin_capture(self, stream, device):
        state = self.get("stream", stream, device)
        assert state.captured is None, "a capture within a capture"
        state.captured = []

    def end_capture(self, stream, device):
        state = self.get("stream", stream, device)
        assert state.captured is not None, "no capture has begun"
        works, state.captured = state.captured, None
        return works

    def replay(self, stream, device, executable):
        self._issue(stream, device)
        for work in self.get("executable graph", executable, device):
            self.submit(stream, device, Work(work.run, work.memory, (*work.things, executable)), capturable=False)

    def record(self, stream, device, event):
        state = self.get("event", event, device)
        state.moment, state.stream = None, stream
        self._issue(stream, device)
        self.submit(
            stream, device, Work(lambda: setattr(state, "moment", self.clock), things=(event,)), capturable=False
        )

    def follow(self, stream, device, event):
        other = self.get("event", event, device).stream
        self.submit(stream, device, Work(lambda: self.wait(other, device)), capturable=False)

    def wait(self, stream, device):
        state = self.get("stream", stream, device)
        assert state.captured is None, "a wait for a stream that is capturing"
        works, state.pending = state.pending, []
        try:
            for work in works:
                if not self.fault:
                    work.run()
        except RefusedError as error:
            (self.fault,) = error.args
        self._host_clock = max(self._host_clock, self.clock)
        if self.fault:
            raise RefusedError(self.fault)

    def wait_for_all(self, device):
        for handle, thing in list(self.things.items()):
            if (thing.kind, thing.device) == ("stream", device):
                self.wait(handle, device)

    def _issue(self, stream, device):
        if self.issue_ms and self.get("stream", stream, device).captured is None:
            issued = self._host_clock = self._host_clock + self.issue_ms
            self.submit(stream, device, Work(lambda: setattr(self, "clock", max(self.clock, issued))))

    def _pending(self):
        return [work for thing in list(self.things.values()) if thing.kind == "stream" for work in thing.value.pending]
