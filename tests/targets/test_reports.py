import functools
import io
import re

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch import nn

from dawn_dist.plan import codec
from dawn_dist.plan.model import OpTable
from dawn_dist.targets.common import machine
from tests.compiling import Blobs, Function, check, finish, imported, run_stage


def test_scalar_code_says_so():
    compiled = check(lambda x: (x.exp(), x.cumsum(1), x.atan()), torch.randn(999, 19))
    reports = [report for _, report in compiled.launched]
    assert [report.vectorized for report in reports].count(True) == 1
    assert any(report.schedule.startswith("scalar loops") and report.tiles > 1 for report in reports)
    assert any("calling atanf" in report.schedule for report in reports)


def test_line_tables_lead_from_an_instruction_to_its_op():
    compiled = check(lambda w, x: (x @ w).sqrt(), torch.rand(32, 32), weights=[torch.rand(32, 32)])
    (launch,) = compiled.linked.plan.call
    ops = codec.decode(compiled.text("import.ops").encode(), OpTable)
    behind, position = {}, 0
    for line in compiled.text(f"codegen.assembly/{launch.kernel}").splitlines():
        if found := re.match(r"\t\.loc\t\d+ (\d+)", line):
            position = int(found[1])
        elif (found := re.match(r"\t\w*?(sqrt|fmadd|fmla|mulps)", line)) and position:
            behind.setdefault(found[1] == "sqrt", set()).update(ops[op].kind for op in launch.origins[position - 1])
    assert behind[True] == {"aten.sqrt.default"}
    assert any(kind.startswith(("aten.mm", "aten.matmul")) for kind in behind[False])


def test_the_assembled_binary_has_the_instructions_that_llvm_would_emit():
    compiled = check(nn.Sequential(nn.Linear(40, 70), nn.GELU(), nn.Softmax(1)), torch.randn(9, 40))
    target = compiled.linked.target
    for name, kernel in compiled.linked.kernels.items():
        with machine.parsed(compiled.text(f"llvm.ir/{name}"), target) as module:
            direct = machine.target_machine(target).emit_object(module)
        objects = (ELFFile(io.BytesIO(binary)) for binary in (compiled.blobs[kernel.binary], direct))
        assembled, emitted = (each.get_section_by_name(".text").data() for each in objects)
        assert assembled == emitted


@pytest.mark.parametrize("chip", ["x86-64-v2", "x86-64-v4"])
def test_an_x86_binary_is_the_same_from_an_aarch64_host(monkeypatch, chip):
    net = nn.Sequential(nn.Linear(40, 70), nn.GELU(), nn.Softmax(1), Function(lambda x: x.cumsum(0).atan()))
    compiled = finish(*imported(net, [torch.randn(9, 40)]), chip)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    for name in compiled.linked.kernels:
        parts = {"llvm.ir": compiled.parts[f"llvm.ir/{name}"]}
        made = run_stage("codegen", parts, compiled.blobs, compiled.linked.target)
        assert made == {part: compiled.parts[f"{part}/{name}"] for part in made}


def test_spills_are_counted():
    def crowded(x):
        """The first root is needed last, so all 24 are alive at once, in 16 registers."""
        roots = [x]
        for _ in range(24):
            roots.append(roots[-1].sqrt())
        return functools.reduce(torch.div, reversed(roots))

    compiled = finish(*imported(Function(crowded), [torch.rand(4096)]), "x86-64-v2")
    ((_, report),) = compiled.launched
    assembly = compiled.text(f"codegen.assembly/{compiled.linked.plan.call[0].kernel}")
    assert report.spills == len(re.findall(r"%[xy]mm\d+, -?\d*\(%r[sb]p\)", assembly)) > 0


def test_a_kernel_compiles_to_the_same_bytes_again():
    compiled = check(nn.Sequential(nn.Linear(19, 37), nn.GELU(), nn.LayerNorm(37)), torch.randn(5, 19))
    for kernel in reversed(compiled.linked.plan.kernels):
        blobs = Blobs()
        parts = {"partition.kernel": blobs.put(compiled.text(f"partition.kernel/{kernel.id}").encode())}
        for stage in ("schedule", "llvm", "codegen"):
            parts |= run_stage(stage, parts, blobs, compiled.linked.target)
        assert parts == {part: compiled.parts[f"{part}/{kernel.id}"] for part in parts}
