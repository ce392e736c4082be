"""From LLVM IR to assembly and an object file, and the figures that the assembly shows."""

import re

from dawn_dist.plan.binaries import KernelReport, Target
from dawn_dist.targets.backend import MachineCode
from dawn_dist.targets.common import assembler, facts, machine

_VECTOR_REGISTER = {"x86_64": re.compile(r"%[xyz]mm(\d+)"), "aarch64": re.compile(r"(?<![\w.])[vqdsh](\d+)\b")}


def generate(llvm_ir: str, target: Target) -> MachineCode:
    assembly, binary = machine.emit(llvm_ir + machine.stamp(target), target)
    return MachineCode(assembly, binary, _report(llvm_ir, assembly, target))


def assemble(assembly: str, llvm_ir: str, target: Target) -> MachineCode:
    return MachineCode(assembly, assembler.assemble(assembly, target), _report(llvm_ir, assembly, target))


def _report(llvm_ir: str, assembly: str, target: Target) -> KernelReport:
    register = _VECTOR_REGISTER[target.triple.partition("-")[0]]
    # Before the end of the prologue, a store to the stack only saves a register of the caller's.
    body = assembly.partition("prologue_end")[2] or assembly
    instructions = [line for line in body.splitlines() if line.startswith("\t") and not line.startswith("\t.")]
    registers = len({number for line in instructions for number in register.findall(line)})
    return facts.report(llvm_ir, registers, _spills(assembly, register))


def _spills(assembly: str, register: re.Pattern[str]) -> int:
    """Saving the caller's registers is no spill, even after an early exit. The unwind directives name those."""
    saved, count = set(re.findall(r"\.cfi_offset b(\d+)", assembly)), 0
    for line in assembly.splitlines():
        if line.endswith("Spill") and (stored := set(register.findall(line))):
            count += not stored <= saved
            saved -= stored
    return count
