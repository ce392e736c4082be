"""LLVM's code generator for a target."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite.binding as llvm

from dawn_dist import activity
from dawn_dist.errors import StageError
from dawn_dist.plan.binaries import Target

_EMISSION = re.compile(r"(?<=emissionKind: )\w+")
_SOURCE_NAME = re.compile(r'^\t\.file\t"([^"]*)"', re.MULTILINE)
_DEBUG_LINES = re.compile(r"^\t\.(?:loc|file)\t.*", re.MULTILINE)
_DEBUG_SECTION = re.compile(r"\n\t\.section\t\.debug_.*(?:\n(?!\t\.(?:section|text|data|bss)\b).*)*")
_UNWINDING = re.compile(r"^\t\.cfi_.*", re.MULTILINE)


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    # With AVX2, a masked load whose first and last lanes are known to be on becomes a plain load of unknown size.
    # If it feeds a store, this pass aborts on it.
    llvm.set_option("dawn", "--x86-disable-avoid-SFB")
    # With AVX-512, a masked load is folded into an op with the same mask. When a later pass takes it out again, it has
    # lost the mask, and may read past the end of a tensor. This turns off all folding after instruction selection.
    llvm.set_option("dawn", "--disable-spill-fusing")


@cache
def target_machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.chip,
        features=",".join(f"+{feature}" for feature in target.features),
        opt=3,
        reloc="pic",
        codemodel="small",
    )
    machine.set_asm_verbosity(True)
    return machine


@contextmanager
def parsed(source: str, target: Target) -> Iterator[llvm.ModuleRef]:
    """A checked module for `target`, in a context of its own so that no earlier module changes its names."""
    # The layout decides the alignment of what states none, so it must be known before the parse.
    layout = "" if "target datalayout" in source else f'target datalayout = "{target_machine(target).target_data}" '
    activity.begin("parse")
    with llvm.create_context() as context:
        try:
            module = llvm.parse_assembly(layout + source, context)
            module.verify()
        except RuntimeError as error:
            raise StageError(str(error).strip(), step="parse") from None
        with module:
            module.triple = target.triple
            yield module


def pass_builder(target: Target) -> llvm.PassBuilder:
    """Loops stay as they were written: the schedules have already unrolled and vectorised them."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = False
    return llvm.create_pass_builder(target_machine(target), tuning)


def optimise(module: llvm.ModuleRef, target: Target) -> None:
    activity.begin("optimise")
    builder = pass_builder(target)
    builder.getModulePassManager().run(module, builder)


def emit(source: str, target: Target) -> tuple[str, bytes]:
    """The assembly and the object file. llvmlite assembles only its host's code, and generates any other twice.

    The two ways give x86 code different line tables. So its object has none, and is the same from every host.
    """
    assembly = emit_assembly(source, target)
    if target.triple.startswith("x86_64"):
        source = _as_module(assembly) if platform.machine() == "x86_64" else _EMISSION.sub("NoDebug", source)
    with parsed(source, target) as module:
        activity.begin("emit-object")
        return assembly, bytes(target_machine(target).emit_object(module))


def _as_module(assembly: str) -> str:
    """LLVM IR that holds the assembly, less its debug information."""
    name = _SOURCE_NAME.search(assembly)
    code = _DEBUG_LINES.sub("", _DEBUG_SECTION.sub("", assembly))
    code = _UNWINDING.sub("", code) if ".cfi_sections .debug_frame" in code else code
    escaped = code.replace("\\", r"\5C").replace('"', r"\22")
    return f'source_filename = "{name[1] if name else ""}" module asm "{escaped}"'


def emit_assembly(source: str, target: Target) -> str:
    with parsed(source, target) as module:
        activity.begin("emit-assembly")
        return str(target_machine(target).emit_assembly(module))


def stamp(target: Target) -> str:
    """LLVM IR that puts the triple and the chip in the section `.dawn.target`, where `link` reads them."""
    text = f"{target.triple} {target.chip}"
    return f"""
        @stamp = private constant [{len(text)} x i8] c"{text}", section ".dawn.target", align 1
        @llvm.compiler.used = appending global [1 x ptr] [ptr @stamp], section "llvm.metadata"
    """
