"""Shared libraries with the vendors' names, whose functions jump to `interfaces`.

The vendors' own bindings load them, and so marshal every argument as they would for a driver. A process cannot unload
them, so each test runs in a child.
"""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import subprocess
import sys
import traceback
from pathlib import Path

from dawn_dist.targets.gpu.chips import CHIPS
from tests.runtime.fake_driver import interfaces, kernels
from tests.runtime.fake_driver.machine import UNKNOWN, Machine, RefusedError

_TYPES = {
    "p": ("void *", ctypes.c_void_p),
    "i": ("int", ctypes.c_int),
    "u": ("unsigned", ctypes.c_uint),
    "b": ("unsigned char", ctypes.c_ubyte),
    "z": ("unsigned long long", ctypes.c_uint64),
    "l": ("long long", ctypes.c_int64),
}
# CUDA's bindings find every other function through this one. Like a driver before 12.8, it lacks the newer timing.
_LOOK_UP = """
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *outcome) {
    *found = 0;
    for (unsigned i = 0; i < sizeof names / sizeof *names; i++)
        if (!__builtin_strcmp(name, names[i])) *found = table[i];
    if (version >= 12080 && !__builtin_strcmp(name, "cuEventElapsedTime")) *found = 0;
    if (outcome) *outcome = !*found;
    return 0;
}
"""


def _signature(letters):
    parameters, _, result = letters.partition(">")
    return _TYPES[result or "i"], [_TYPES[letter] for letter in parameters]


def build(folder):
    (folder / "lib").mkdir()
    for kind, make in interfaces.DRIVERS.items():
        driver = make(Machine([]))
        for interface in (driver, interfaces.LIBRARIES[kind](driver)):
            functions = interface.functions()
            source = [f"void *table[{len(functions)}];"]
            for index, (name, (letters, _)) in enumerate(functions.items()):
                (result, _), parameters = _signature(letters)
                declared = ", ".join(f"{c} a{i}" for i, (c, _) in enumerate(parameters)) or "void"
                passed = ", ".join(f"a{i}" for i in range(len(parameters)))
                source.append(
                    f"{result} {name}({declared}) {{ return (({result} (*)({declared}))table[{index}])({passed}); }}"
                )
            if isinstance(interface, interfaces.Cuda):
                source += "static const char *names[] = {" + ", ".join(f'"{n}"' for n in functions) + "};", _LOOK_UP
            options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{interface.library}"]
            command = ["gcc", *options, "-xc", "-", "-o", folder / "lib" / interface.library]
            subprocess.run(command, input="\n".join(source), text=True, check=True)
    return folder


class FakeDriver:
    """What a test in the child is given: two cards of the target's chip, until it changes `machine.chips`."""

    def __init__(self, folder, name):
        self.target, self.folder = CHIPS[name].target, Path(folder)
        self.machine = Machine([self.target.chip] * 2)
        self.machine.images = kernels.by_hand
        self.driver = interfaces.DRIVERS[self.target.kind](self.machine)
        self._callbacks = []
        os.environ["ROCM_PATH"] = str(folder)
        sys.modules["rocm_sdk"] = None
        self._install(self.driver)
        self._install(interfaces.LIBRARIES[self.target.kind](self.driver))

    def name(self, role):
        return self.driver.name(role)

    def _install(self, interface):
        functions = interface.functions()
        library = ctypes.CDLL(str(self.folder / "lib" / interface.library))
        table = (ctypes.c_void_p * len(functions)).in_dll(library, "table")
        for index, (name, (letters, function)) in enumerate(functions.items()):
            (_, result), parameters = _signature(letters)
            callback = ctypes.CFUNCTYPE(result, *(kind for _, kind in parameters))(self._guarded(name, function))
            self._callbacks.append(callback)
            table[index] = ctypes.cast(callback, ctypes.c_void_p)

    def _guarded(self, name, function):
        def call(*arguments):
            with self.machine.lock:
                try:
                    self.machine.enter(name)
                    return function(*arguments) or 0
                except RefusedError as error:
                    if name == self.name("StreamEndCapture"):  # A capture ends even when ending it fails.
                        self.machine.end_capture(arguments[0], self.driver.device)
                    if name.startswith("hip"):
                        (self.driver.last_error,) = error.args
                    return error.args[0]
                except Exception:
                    self.machine.breaches.append(f"{name}{arguments}\n{traceback.format_exc()}")
                    return UNKNOWN

        return call


def run_in_child(folder, target, test, seconds):
    """Fails if `test(driver)` does, if a rule was broken, or if anything is left on the device."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", __name__, "tests.runtime.gpu_programs", "cuda.bindings.driver"])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, folder, target, test))
    child.start()
    sender.close()
    child.join(seconds)
    if child.is_alive():
        child.kill()
        child.join()
    assert child.exitcode == 0, f"the child crashed or hung, with status {child.exitcode}"
    problem = receiver.recv()
    assert not problem, problem


def _child(sender, folder, target, test):
    faulthandler.enable()
    gpu, problems = FakeDriver(folder, target), []
    sys.unraisablehook = lambda event: problems.append("".join(traceback.format_exception(event.exc_value)))
    try:
        test(gpu)
        gc.collect()
        assert not gpu.machine.held(), f"left on the device: {gpu.machine.held()}"
        assert (gpu.driver.contexts, gpu.driver.number) == ([], 0), "the thread's current device has changed"
        assert not gpu.driver.last_error, "an error is left for another library to find"
    except BaseException as error:
        problems.append("".join(traceback.format_exception(error)))
    sender.send("\n".join([*gpu.machine.breaches[:2], *problems])[-20_000:])
