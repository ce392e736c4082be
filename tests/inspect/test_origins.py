"""Tracking origins changes neither the instructions that are generated nor the sharing of kernels."""

import io
import re
from collections import Counter
from functools import cache

import pytest
import torch
from elftools.elf.elffile import ELFFile
from torch.nn import functional

from dawn_dist.inspect import lines
from dawn_dist.inspect.lines import Language
from dawn_dist.ir.mlir import modules
from dawn_dist.ir.passes import steps
from dawn_dist.plan import codec
from dawn_dist.plan.launches import Plan
from dawn_dist.plan.model import OpTable
from dawn_dist.targets import registry
from tests.compiling import TARGETS, VENDORS, Blobs, Function, imported, run_stage
from tests.importing import from_file

CHIPS = ("x86-64-v3", "x86-64-v4", "aarch64", *VENDORS)
# No tile divides these sizes, so the code for the edges is compared too.
CASES = {
    "elementwise": (lambda x, y: torch.exp(torch.sqrt(x)) * y + torch.tanh(y), [], [(37, 50), (50,)]),
    "reduction": (lambda w, x: functional.layer_norm(x, (200,), w).softmax(-1), [(200,)], [(37, 200)]),
    "contraction": (lambda w, b, x: functional.gelu(functional.linear(x, w, b)), [(136, 72), (136,)], [(70, 72)]),
    "attention": (lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True), [], [(1, 2, 70, 32)] * 3),
}


def lowered(module, inputs):
    parts, blobs = imported(module, inputs)
    return parts | run_stage("linalg", parts, blobs), blobs


@cache
def case(kind):
    function, weights, inputs = CASES[kind]
    return lowered(Function(function, map(torch.rand, weights)), map(torch.rand, inputs))


def partitioned(parts, blobs, chip):
    """The plan, and each kernel's text."""
    made = run_stage("partition", parts, blobs, TARGETS[chip])
    plan = codec.decode(blobs[made["partition.plan"]], Plan)
    return plan, {kernel.id: blobs[made[f"partition.kernel/{kernel.id}"]].decode() for kernel in plan.kernels}


def tracked(text, chip):
    """The assembly and the binary, from the stages as they are."""
    blobs = Blobs()
    parts = {"partition.kernel": blobs.put(text.encode())}
    for stage in ("schedule", "llvm", "codegen"):
        parts |= run_stage(stage, parts, blobs, TARGETS[chip])
    return blobs[parts["codegen.assembly"]].decode(), blobs[parts["codegen.binary"]]


def untracked(text, chip):
    """The same from a compiler that is given no location and makes no line table."""
    backend = registry.backend(TARGETS[chip])
    with modules.context():
        module = modules.parse(text)
        module = modules.parse(module.operation.get_asm(enable_debug_info=False))
        steps.run(backend.schedule(module, {}), module)
        module = modules.parse(module.operation.get_asm(enable_debug_info=False))
        steps.run([step for step in backend.to_llvm_dialect() if "debug-info" not in step.name], module)
        llvm_ir = backend.to_llvm_ir(module)
    assert "!dbg" not in llvm_ir
    if chip == "aarch64":
        # Line tables bring directives for unwinding, and LLVM moves no instruction across one. That changes the order
        # within a prologue, so this side is given the directives too.
        llvm_ir = re.sub(r'nounwind(?=.*"dawn)', "nounwind uwtable(sync)", llvm_ir)
    code = backend.generate(llvm_ir)
    return code.assembly, code.binary


def instructions(assembly):
    return [line for line in lines.read(assembly, Language.ASSEMBLY) if line.is_code]


def machine_code(binary):
    (code,) = (s.data() for s in ELFFile(io.BytesIO(binary)).iter_sections() if s.name.startswith(".text") and s.data())
    return code


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kind", CASES)
def test_line_tables_change_no_instruction(kind, chip):
    plan, texts = partitioned(*case(kind), chip)
    assert kind in {kernel.kind for kernel in plan.kernels}
    for text in texts.values():
        (assembly, binary), (plain_assembly, plain_binary) = tracked(text, chip), untracked(text, chip)
        ours, plain = instructions(assembly), instructions(plain_assembly)
        assert any(line.places for line in ours)
        assert not any(line.places for line in plain)
        assert [line.text for line in ours] == [line.text for line in plain]
        assert machine_code(binary) == machine_code(plain_binary)


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, x, y):
        x = torch.tanh(self.early(x))
        x = functional.scaled_dot_product_attention(x, x, x).softmax(-1)
        y = torch.tanh(self.late(y))
        return x, functional.scaled_dot_product_attention(y, y, y).softmax(-1)


class Once(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.other = torch.nn.Linear(32, 32)

    def forward(self, tokens):
        mixed = self.other(tokens)
        mixed = torch.tanh(mixed)
        attended = functional.scaled_dot_product_attention(mixed, mixed, mixed)
        return attended.softmax(-1)


@pytest.fixture(scope="module")
def layers():
    return [lowered(module, [torch.rand(1, 2, 16, 32) for _ in range(n)]) for module, n in ((Twice(), 2), (Once(), 1))]


@pytest.mark.parametrize("chip", ["x86-64-v3", *VENDORS])
def test_equal_layers_share_kernels_whatever_their_names_and_lines(layers, chip):
    (plan, texts), (single, single_texts) = (partitioned(*each, chip) for each in layers)
    assert texts == single_texts
    assert Counter(launch.kernel for launch in plan.call) == Counter(2 * [launch.kernel for launch in single.call])

    parts, blobs = layers[0]
    ops = codec.decode(blobs[parts["import.ops"]], OpTable)
    for kernel in {launch.kernel for launch in single.call}:
        shared = (launch for launch in plan.call if launch.kernel == kernel)
        early, late = ({ops[op].source for held in launch.origins for op in held} for launch in shared)
        assert early
        assert late
        assert early.isdisjoint(late)


def test_the_ops_in_a_branch_have_positions_of_their_own():
    module = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.sqrt(), (x,)))
    parts, blobs = lowered(module, [torch.rand(5)])
    ops = codec.decode(blobs[parts["import.ops"]], OpTable).ops
    plan, texts = partitioned(parts, blobs, "x86-64-v3")
    (launch,) = (each for each in plan.call if "scf.if" in texts[each.kernel])
    for name in ("exp", "sqrt"):
        (line,) = (each for each in lines.read(texts[launch.kernel], Language.MLIR) if f"math.{name}" in each.text)
        assert [ops[op - 1].kind for place in line.places for op in launch.origins[place - 1]] == [
            f"aten.{name}.default"
        ]
    assert not any(op.source.startswith("<") for op in ops)


def test_a_kernel_that_reads_an_ops_result_does_not_claim_the_op():
    parts, blobs = lowered(Function(lambda a, b: (a @ b).sum(0).exp()), [torch.rand(32, 32), torch.rand(32, 32)])
    ops = codec.decode(blobs[parts["import.ops"]], OpTable)
    plan, _ = partitioned(parts, blobs, "x86-64-v3")
    assert {ops[op].name for held in plan.call[-1].origins for op in held} == {"sum_1", "exp"}


def test_a_reduction_is_named_after_its_op():
    parts, blobs = lowered(Function(lambda x: (x.sum(0), x.mean(0), x.amax(0), x.sum(1))), [torch.rand(4, 4)])
    ops = codec.decode(blobs[parts["import.ops"]], OpTable).ops
    assert [op.name for op in ops if op.name != "div"] == ["sum_1", "mean", "amax", "sum_2"]
    assert [op.part_of for op in ops if op.name.startswith("sum")] == ["sum", "sum"]


NAMED = """\
!m = tensor<8x8xf32>
func.func @main(%a: !m, %b: !m, %c: tensor<8xf32>) -> tensor<8xf32> {
  %e = tensor.empty() : !m
  %n = arith.constant 0 : index
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %0 = linalg.matmul ins(%a, %b : !m, !m) outs(%a : !m) -> !m
  %1 = linalg.broadcast ins(%c : tensor<8xf32>) outs(%e : !m) dimensions = [0]
  %2 = linalg.elementwise kind=#linalg.elementwise_kind<sub> ins(%0, %1 : !m, !m) outs(%e : !m) -> !m
  %3 = linalg.transpose ins(%2 : !m) outs(%e : !m) permutation = [1, 0]
  %4 = linalg.map { math.sin } ins(%3 : !m) outs(%e : !m)
  %5 = linalg.softmax dimension(1) ins(%4 : !m) outs(%e : !m) -> !m
  %6 = scf.for %i = %n to %three step %one iter_args(%x = %5) -> !m {
    %root = linalg.elementwise kind=#linalg.elementwise_kind<sqrt> ins(%x : !m) outs(%e : !m) -> !m
    scf.yield %root : !m
  }
  %7 = linalg.reduce { arith.minimumf } ins(%6 : !m) outs(%c : tensor<8xf32>) dimensions = [0]
  return %7 : tensor<8xf32>
}
"""


def test_named_linalg_ops_in_a_file_keep_their_lines(tmp_path):
    (tmp_path / "named.mlir").write_text(NAMED)
    model = from_file(tmp_path / "named.mlir")
    parts = model.parts | run_stage("linalg", model.parts, model.blobs)

    def sources(ids):
        return " ".join(NAMED.splitlines()[int(model.ops[op - 1].source.rpartition(":")[2]) - 1] for op in set(ids))

    code = [line for line in lines.read(model.blobs[parts["linalg.ir"]].decode(), Language.MLIR) if line.is_code]
    assert [line.text.split()[0] for line in code if not line.places and "tensor.empty" not in line.text] == ["return"]
    made_by = {"arith.mulf": "matmul", "math.sin": "map", "math.exp": "softmax", "arith.minimumf": "reduce"}
    for arithmetic, named in made_by.items():
        assert f"linalg.{named} " in sources(op for line in code if arithmetic in line.text for op in line.places)

    plan, texts = partitioned(parts, model.blobs, "x86-64-v3")
    (loop,) = (launch for launch in plan.call if "scf.for" in texts[launch.kernel])
    roots = [line for line in instructions(tracked(texts[loop.kernel], "x86-64-v3")[0]) if "sqrt" in line.text]
    assert roots
    for line in roots:
        assert "<sqrt>" in sources(op for place in line.places for op in loop.origins[place - 1])
