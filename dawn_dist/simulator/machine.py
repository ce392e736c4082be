"""Compiles the simulator's own LLVM IR, and kernels against it, for the host."""

import ctypes
import mmap
import re
import threading
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cache
from importlib import resources
from itertools import count
from string import Template

import llvmlite.binding as llvm
import numpy as np

from dawn_dist.runtime import host
from dawn_dist.runtime.tensors import Array
from dawn_dist.simulator import limits, models
from dawn_dist.simulator.faults import SimulatorError, Violation
from dawn_dist.simulator.models import forms

_FILES = ("threads", "memory", "clocks", "barriers", "nvptx", "wgmma", "tma", "amdgcn", "rounding")
_FLUSHING_CHIPS = ("gfx90a",)
# LLVM's code generator calls the conversions by itself.
_ALWAYS_NEEDED = ("sim.run", "sim.read", "sim.write", "__truncsfbf2", "__truncdfbf2", "__truncdfhf2")
_RUN = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p)
_EXPORT = re.compile(r"^define (?!internal)([^@]*@([\w.]+)\([^)]*\))|^@(sim\.\w+) = global", re.MULTILINE)

# Both save what the C calling convention has a callee keep, on the stack that they leave.
_X86_SAVED = ("rbp", "rbx", "r12", "r13", "r14", "r15")
_X86_LEAVE = [*(f"pushq %{name}" for name in _X86_SAVED), "movq %rsp, (%rdi)", "movq %rsi, %rsp"]
_ARM_SAVED = [*(f"x{n}, x{n + 1}" for n in range(19, 31, 2)), *(f"d{n}, d{n + 1}" for n in range(8, 16, 2))]
_ARM_LEAVE = [*(f"stp {pair}, [sp, #-16]!" for pair in _ARM_SAVED), "mov x9, sp", "str x9, [x0]", "mov sp, x1"]
_STACK_SWITCHES = {
    "x86_64": [
        *("switch:", *_X86_LEAVE, *(f"popq %{name}" for name in reversed(_X86_SAVED)), "retq"),
        *("start:", *_X86_LEAVE, "callq *%rdx", "ud2"),
    ],
    "aarch64": [
        *("switch:", *_ARM_LEAVE, *(f"ldp {pair}, [sp], #16" for pair in reversed(_ARM_SAVED)), "ret"),
        *("start:", *_ARM_LEAVE, "blr x2", "brk #1"),
    ],
}


def source(architecture: str) -> str:
    """All of the simulator's own LLVM IR."""
    text = "\n".join(resources.files(models).joinpath(f"{name}.ll").read_text() for name in _FILES)
    numbers = {name: value for name, value in vars(limits).items() if name.isupper()}
    text = Template(text).substitute(numbers, **{violation.name: violation.value for violation in Violation})
    assembly = (f'module asm "{line}"' for line in (".text", ".p2align 4", *_STACK_SWITCHES[architecture]))
    return "\n".join([*assembly, text, *forms.definitions()])


def why_not() -> str | None:
    """Why this machine cannot simulate, or None if it can."""
    if host.architecture() not in _STACK_SWITCHES:
        return f"the simulator does not run on {host.architecture()}"
    if host.architecture() == "x86_64" and not {"avx2", "f16c", "fma"} <= host.features():
        return "the simulator needs a CPU with AVX2, F16C and FMA"
    return None


class Machine:
    """There is one in a process, with its state in globals, so a launch holds `lock`.

    A model is compiled when a kernel first calls it, so a process pays only for the instructions that it meets.
    """

    def __init__(self) -> None:
        if reason := why_not():
            raise SimulatorError(reason)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
        self.lock = threading.RLock()
        self._loader = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        self._names = count()
        self._source = source(host.architecture())
        self.declarations = {
            found[2] or found[3]: f"declare {found[1]}" if found[2] else f"@{found[3]} = external global i8"
            for found in _EXPORT.finditer(self._source)
        }
        """By name, for each symbol that a kernel may use."""
        self._own: dict[str, int] = {}
        self._libraries: list[llvm.ResourceTracker] = []
        stacks = mmap.mmap(-1, limits.MAX_THREADS * limits.STACK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # A thread uses a few pages of its stack.
            stacks.madvise(mmap.MADV_NOHUGEPAGE)
        self._stacks = np.frombuffer(stacks, np.uint8)

    def load(self, text: str, needed: Set[str], symbols: Sequence[str]) -> llvm.ResourceTracker:
        """A translated kernel's code, which maps `symbols` to addresses for as long as it is referred to.

        `needed` names what it uses of `declarations`.
        """
        with self.lock:
            if missing := {*needed, *_ALWAYS_NEEDED} - self._own.keys():
                self._add_models(missing)
            with _parsed(text, optimise=False) as (module, generator):
                binary = bytes(generator.emit_object(module))
            return self._link(binary, symbols, {name: self._own[name] for name in (*needed, *_ALWAYS_NEEDED)})

    def _add_models(self, wanted: Set[str]) -> None:
        """The first library defines all the state, and later ones import it."""
        # LLVM assumes that a variable which was ever internal lies within 2 GB of the code, and libraries may not.
        with _parsed(self._source.replace(" = internal global ", " = global "), optimise=True) as (module, generator):
            state = [each for each in module.global_variables if each.linkage != llvm.Linkage.private]
            exports = []
            for each in (*state, *(function for function in module.functions if not function.is_declaration)):
                if each.name in self._own:
                    each.linkage = "available_externally"
                elif each.name in wanted or not each.is_function:
                    each.linkage, each.visibility = "external", "protected"
                    exports.append(each.name)
                else:
                    each.linkage = "internal"
            tuning = llvm.create_pipeline_tuning_options(speed_level=2)
            tuning.loop_vectorization = False
            builder = llvm.create_pass_builder(generator, tuning)
            builder.getModulePassManager().run(module, builder)
            library = self._link(bytes(generator.emit_object(module)), exports, self._own)
        self._libraries.append(library)
        self._own |= {name: library[name] for name in exports}

    def prepare(self, regions: Array, chip: str | None, grid: tuple[int, int, int], planes: int) -> None:
        """For the blocks of one launch."""
        settings = {"regions": regions.ctypes.data, "region_count": len(regions), "flushes": chip in _FLUSHING_CHIPS}
        (ctypes.c_int64 * 3).from_address(self._own["sim.grid"])[:] = list(grid)
        for name, value in (*settings.items(), ("planes", planes)):
            ctypes.c_int64.from_address(self._own[f"sim.{name}"]).value = value

    def run(self, entry: int, arguments: Array, block: int, threads: int, warp: int) -> list[int] | None:
        """Runs one block. The result is its `%Report` if it broke a rule."""
        if _RUN(self._own["sim.run"])(entry, arguments.ctypes.data, block, threads, warp, self._stacks.ctypes.data):
            return None
        return list((ctypes.c_uint64 * 6).from_address(self._own["sim.report"]))

    def _link(self, binary: bytes, exports: Sequence[str], imports: dict[str, int]) -> llvm.ResourceTracker:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(self._loader, f"simulated{next(self._names)}")


@cache
def get() -> Machine:
    return Machine()


@contextmanager
def _parsed(text: str, *, optimise: bool) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    # One level for every x86 host. Newer ones round to bfloat16 with an instruction that drops subnormal numbers.
    chip = "x86-64-v3" if host.architecture() == "x86_64" else "generic"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu=chip, opt=2 if optimise else 0, reloc="pic", codemodel="small")
    head = f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(head + text, context) as module:
        module.verify()
        yield module, machine
