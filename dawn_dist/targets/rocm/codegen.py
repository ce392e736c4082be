"""From LLVM IR to AMDGCN, and through `lld` to an hsaco."""

import io
from dataclasses import replace
from typing import Any

import msgspec
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.common import assembler, facts, machine
from dawn_dist.targets.common.tools import Tool
from dawn_dist.targets.gpu import reports
from dawn_dist.targets.gpu.chips import Chip

LLD = Tool("lld", "ziglang", "ziglang/zig", extra="rocm")

_CODE_OBJECT = """
!llvm.module.flags = !{!1000000}
!1000000 = !{i32 1, !"amdhsa_code_object_version", i32 500}
"""
"""Version 5. LLVM's default, 6, loads only from ROCm 6.3 on."""


def generate(llvm_ir: str, chip: Chip) -> MachineCode:
    return _link(*machine.emit(llvm_ir + _CODE_OBJECT, chip.target), llvm_ir, chip)


def assemble(assembly: str, llvm_ir: str, chip: Chip) -> MachineCode:
    return _link(assembly, assembler.assemble(assembly, chip.target), llvm_ir, chip)


def _link(assembly: str, relocatable: bytes, llvm_ir: str, chip: Chip) -> MachineCode:
    hsaco, _ = LLD.run(["ld.lld", "-shared", "--no-undefined", "input", "-o", "output"], relocatable)
    notes = _notes(hsaco)
    # The two kinds of vector register share one file, and the count is of both.
    both, accumulators = notes[".vgpr_count"], notes[".agpr_count"]
    shared, private = notes[".group_segment_fixed_size"], notes[".private_segment_fixed_size"]
    gpu = reports.stated(llvm_ir, assembly, chip, registers=both, shared=shared, private=private)
    gpu = replace(gpu, accumulator_registers=accumulators, scalar_registers=notes[".sgpr_count"])
    return MachineCode(assembly, hsaco, facts.report(llvm_ir, both - accumulators, notes[".vgpr_spill_count"], gpu))


def _notes(hsaco: bytes) -> Any:
    sections = (section for section in ELFFile(io.BytesIO(hsaco)).iter_sections() if isinstance(section, NoteSection))
    note = next(note for section in sections for note in section.iter_notes() if note["n_name"] == "AMDGPU")
    return msgspec.msgpack.decode(note["n_descdata"])["amdhsa.kernels"][0]
