"""The harness of a Triton kernel. It may update its results in place, so every launch is given them afresh."""

import random
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from dawn_dist.errors import StageError
from dawn_dist.plan import codec
from dawn_dist.plan.binaries import Target
from dawn_dist.plan.launches import Launch, Plan
from dawn_dist.plan.model import Reference, Signature
from dawn_dist.plan.program import VERSION, Linked, LinkedKernel
from dawn_dist.plan.tuning import Uses
from dawn_dist.runtime import comparison
from dawn_dist.runtime.gpu import vendors
from dawn_dist.runtime.gpu.driver import Driver
from dawn_dist.runtime.gpu.hardware import Hardware
from dawn_dist.runtime.gpu.launches import SCRATCH, STATUS, Launches
from dawn_dist.runtime.tensors import Array
from dawn_dist.runtime.validation import Sizes
from dawn_dist.stages import link
from dawn_dist.stages.contract import Blobs, Request
from dawn_dist.stages.tune import operands
from dawn_dist.stages.verify import views

_FLUSH_BYTES, _FLUSHES = 256 << 20, 4
"""Zeroing this much empties the L2 cache, as Triton's own tuner does. Doing so several times keeps the device busy
until Python has issued the launch, so that its time holds no wait."""
_NO_PLAN = Plan(Signature((), (), ()), (), (), (), ())


def connect(target: Target) -> Driver:
    if isinstance(card := vendors.find(target), str):
        raise StageError(f"nothing can be timed here: {card}")
    return vendors.connect(target, card)


class TritonHarness:
    """Checks every form of launch that the model has, and times the first. `stack` releases the device."""

    def __init__(self, request: Request, blobs: Blobs, stack: ExitStack) -> None:
        self._target, self._read = request.resolved_target, blobs.get
        uses = codec.decode(request.options["launches"].encode(), Uses)
        integers = self._integers(request, blobs) if uses.has_integers else {}
        seeded = np.random.default_rng(0)
        self._cases: list[tuple[Launch, list[Array]]] = []
        for launch in uses.launches:
            real, given = integers.get(launch, {}), list(enumerate(operands.views_of(launch)))
            for span in views.SPANS:
                data = [view.noise(seeded, span) if view.dtype.is_float else real[place] for place, view in given]
                self._cases.append((launch, data))
        self._driver = connect(self._target)
        stack.callback(self._driver.close)

    def expected(self, default: LinkedKernel) -> list[list[Array]]:
        answers = self.answers(default)
        for (launch, data), results in zip(self._cases, answers, strict=True):
            first = len(launch.reads)
            for view, before, after in zip(operands.views_of(launch)[first:], data[first:], results, strict=True):
                if np.isfinite(view.numbers(view.over(after))[view.over(after) != view.over(before)]).any():
                    return answers
        raise StageError("on seeded inputs the first configuration writes nothing finite, so no other can be checked")

    def answers(self, kernel: LinkedKernel) -> list[list[Array]]:
        """For each case, the bytes of each view that is written."""
        answers = []
        for launch, data in self._cases:
            with ExitStack() as stack:
                addresses = [self._uploaded(each, stack) for each in data]
                self._prepared(kernel, launch, addresses, stack)()
                results = [np.empty_like(each) for each in data[len(launch.reads) :]]
                for result, address in zip(results, addresses[len(launch.reads) :], strict=True):
                    self._driver.download(result, address)
                self._driver.synchronize()
            answers.append(results)
        return answers

    def difference(self, got: Sequence[Sequence[Array]], expected: Sequence[Sequence[Array]]) -> str | None:
        for (launch, _), *results in zip(self._cases, got, expected, strict=True):
            given = operands.views_of(launch)
            halves = [view.dtype for view in given if view.dtype.is_half]
            for view, *pair in zip(given[len(launch.reads) :], *results, strict=True):
                ours, theirs = (view.numbers(view.over(each)) for each in pair)
                rounding = view.dtype if view.dtype.is_half else min(halves, default=None)
                if found := views.mismatch_after(rounding, ours, theirs, comparison.TOLERANCE):
                    return found
        return None

    def turns(self, kernels: Mapping[str, LinkedKernel]) -> Generator[dict[str, float], None, None]:
        """The seconds of one launch of each, again and again."""
        (launch, data), driver, shuffled = self._cases[0], cast(Hardware, self._driver), random.Random(0).sample
        with ExitStack() as stack:
            addresses = [self._uploaded(each, stack) for each in data]
            fresh = {place: self._uploaded(data[place], stack) for place in range(len(launch.reads), len(data))}
            flushed = self._allocated(_FLUSH_BYTES, stack)
            issues = {name: self._prepared(kernel, launch, addresses, stack) for name, kernel in kernels.items()}

            def lead() -> None:
                for place, source in fresh.items():
                    driver.copy(addresses[place], source, data[place].nbytes)
                for _ in range(_FLUSHES):
                    driver.zero(flushed, _FLUSH_BYTES)

            while True:
                yield {name: driver.laps([issues[name]], lead)[0] / 1000 for name in shuffled([*issues], len(issues))}

    def _integers(self, request: Request, blobs: Blobs) -> dict[Launch, dict[int, Array]]:
        plan = codec.decode(blobs.get(request.inputs["partition.plan"]), Plan)
        launches = [each for each in (*plan.load, *plan.call) if each.kernel == request.options["kernel"]]
        example = codec.decode(blobs.get(request.inputs["import.reference"]), Reference).examples[0]
        return operands.integers(link.program(request, blobs), launches, example, blobs.get, connect(self._target))

    def _prepared(
        self, kernel: LinkedKernel, launch: Launch, addresses: Sequence[int], stack: ExitStack
    ) -> Callable[[], None]:
        assert kernel.report.gpu is not None
        function = self._driver.load(kernel.binary, self._read(kernel.binary), kernel.report.gpu)
        stack.callback(self._driver.unload, function)
        linked = Linked(VERSION, self._target, _NO_PLAN, {kernel.binary: kernel}, None, (), "")
        own = replace(launch.configured(kernel.report.configuration), kernel=kernel.binary)
        launches = Launches(linked, [own], Sizes({}))
        extra = {buffer: self._allocated(max(1, launches.nbytes[buffer]), stack) for buffer in (SCRATCH, STATUS)}
        return partial(launches.issue, self._driver, {kernel.binary: function}, dict(enumerate(addresses)) | extra)

    def _allocated(self, nbytes: int, stack: ExitStack) -> int:
        address = self._driver.allocate(nbytes)
        stack.callback(self._driver.free, address)
        return address

    def _uploaded(self, data: Array, stack: ExitStack) -> int:
        self._driver.upload(address := self._allocated(data.nbytes, stack), data)
        return address
