"""The only code that differs between hosts, the switch between threads, works on AArch64 too."""

import re
import subprocess

import llvmlite.binding as llvm
import pytest

from dawn_dist.simulator import limits, machine
from tests import aarch64

# Each thread keeps an integer and a float in registers across a shuffle and a barrier. Every thread adds 3.
PROGRAM = f"""
    @stacks = internal global [64 x [{limits.STACK_BYTES} x i8]] zeroinitializer, align 64

    define internal void @body(ptr %total) {{
      %t = call i32 @sim.nvvm.read.ptx.sreg.tid.x()
      %own = uitofp i32 %t to float
      %word = call i32 @sim.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %t, i32 1, i32 31)
      %theirs = uitofp i32 %word to float
      call void @sim.nvvm.barrier.cta.sync.aligned.all(i32 0)
      %both = fadd float %own, %theirs
      %sum = fptoui float %both to i32
      %odd = or i32 %t, 1
      %twice = mul i32 %odd, 2
      %minus_one = sub i32 %sum, %twice
      %three = add i32 %minus_one, 4
      %before = load i32, ptr %total
      %after = add i32 %before, %three
      store i32 %after, ptr %total
      ret void
    }}

    define i32 @main() {{
      %total = alloca i32
      store i32 0, ptr %total
      call i1 @sim.run(ptr @body, ptr %total, i64 0, i64 64, i64 32, ptr @stacks)
      %result = load i32, ptr %total
      ret i32 %result
    }}
"""


def test_threads_switch_under_qemu(tmp_path):
    if reason := aarch64.available():
        pytest.skip(reason)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # llvmlite can assemble only for its own machine.
    source, assembly = machine.source("aarch64"), re.compile(r'^module asm "(.*)"$', re.MULTILINE)
    (tmp_path / "switch.s").write_text("\n".join([".globl switch, start", *assembly.findall(source), ""]))
    triple = "aarch64-unknown-linux-gnu"
    module = llvm.parse_assembly(f'target triple = "{triple}"\n{assembly.sub("", source)}{PROGRAM}')
    generator = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    (tmp_path / "program.o").write_bytes(generator.emit_object(module))
    link = [aarch64.COMPILER, "-static", "program.o", "switch.s", "-lm", "-o", "program"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert subprocess.run([aarch64.QEMU, tmp_path / "program"]).returncode == 64 * 3
