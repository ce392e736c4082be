import re
import subprocess
import sys

import pytest
import torch

from dawn_dist.inspect import lines
from dawn_dist.inspect.lines import LANGUAGES, Language
from dawn_dist.stages.pipeline import STAGES
from tests.compiling import check
from tests.inspect.net import CLONE, EXP, SECOND, SQRT, TARGETS, traced

# Dawn's exp is a polynomial, so from `schedule` on it is known by its multiply-adds.
MARKS = {SQRT: r"sqrt", EXP: r"\.exp\b|fma|fmadd|fmuladd"}
LOADED = """\
import sys
from dawn_dist.cli import main

try:
    main(sys.argv[1:])
except SystemExit as end:
    print(end.code, sorted({"ray", "torch", "torch_mlir", "llvmlite"} & set(sys.modules)))
"""


def test_ops_have_their_modules_lines_shapes_and_kernels(dawn):
    ops = dawn("ops net --target cpu --json")
    assert [op["id"] for op in ops] == list(range(1, len(ops) + 1))
    first, second = (op for op in ops if op["kind"] == "aten.mm.default")
    assert (second["module"], second["source"].endswith(SECOND), second["shapes"]) == ("second", True, [[64, 64]])
    assert first["kernels"] == second["kernels"] != []
    assert {op["module"] for op in dawn("ops net second --target cpu --json")} == {"second"}


def test_an_op_is_named_by_id_name_kind_module_or_line(dawn):
    (root,) = dawn(f"ops net {SQRT} --target cpu --json")
    for spelling in (root["id"], root["name"], root["kind"], root["source"], f"./{SQRT}"):
        assert dawn(f"ops net {spelling} --target cpu --json") == [root]
    assert [op["id"] for op in dawn("ops net 3,1,3 --target cpu --json")] == [3, 1]
    assert dawn(f"ops net {SECOND} --target cpu --json") == dawn("ops net second --target cpu --json")


def test_a_decomposed_function_is_found_by_its_name(dawn):
    first, second, both = (
        dawn(f"ops net {spelling} --target cpu --json") for spelling in ("first", "second", "linear")
    )
    assert both == first + second
    assert "linear" not in {op["name"] for op in both}


@pytest.mark.parametrize("target", TARGETS)
def test_two_fused_ops_never_appear_in_each_others_trace(dawn, target):
    kernels = [dawn(f"ops net {op} --target {target} --json")[0]["kernels"] for op in MARKS]
    assert kernels[0] == kernels[1]
    for op, other in ((SQRT, EXP), (EXP, SQRT)):
        texts = traced(dawn, op, target)
        assert list(texts) == [(s, part) for s, part in LANGUAGES if s in STAGES and part not in ("ttir", "ttgir")]
        for part, text in texts.items():
            assert re.search(MARKS[op], text), part
            # A GPU's exact square root is itself refined with multiply-adds.
            if not (op == SQRT and part == ("codegen", "assembly") and target != "cpu"):
                assert not re.search(MARKS[other], text), part
        assert re.search(MARKS[op], dawn(f"show net codegen --op {op} --target {target}"))


def test_a_shared_kernel_resolves_to_the_right_layer(dawn):
    traces = [dawn(f"trace net {layer} --target cpu --json") for layer in ("first", "second")]
    first, second = (next(use for use in trace["kernels"] if use["kind"] == "contraction") for trace in traces)
    assert (first["kernel"], first["other_launches"]) == (second["kernel"], 1)
    assert first["launches"][0] + 1 == second["launches"][0]


def test_it_says_where_an_op_was_fused_or_removed(dawn):
    (exp,) = dawn(f"ops net {EXP} --target cpu --json")
    assert re.search(rf"fused in partition with ops? {exp['id']}\b", dawn(f"trace net {SQRT} --target cpu"))
    unused = next(op for op in dawn("ops net first --target cpu --json") if op["kind"].startswith("aten.mul"))
    assert "folded or removed in linalg" in dawn(f"trace net {unused['id']} --target cpu")
    assert dawn(f"trace net {CLONE} --target cpu --json")["sections"][0]["stage"] == "import"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("stage", ["import", "linalg", "partition", "schedule", "llvm", "codegen"])
def test_a_line_that_show_prints_leads_back_to_the_source(dawn, stage, target):
    shown = dawn(f"show net {stage} --target {target}").splitlines()
    number = next(n for n, line in enumerate(shown, 1) if "sqrt" in line and line[0].isspace())
    found = dawn(f"trace net {stage}:{number} --target {target} --json")
    assert [op["source"].rpartition("/")[2] for each in found["origins"] for op in each["ops"]] == [SQRT]


def test_a_line_of_a_shared_kernel_has_an_origin_for_each_launch(dawn):
    kernel = next(row["id"] for row in dawn("kernels net --target cpu --json") if row["class"] == "contraction")
    shown = dawn(f"show net schedule --kernel {kernel} --target cpu").splitlines()
    number = next(n for n, line in enumerate(shown, 1) if "fma" in line)
    found = dawn(f"trace net schedule:{number} --kernel {kernel} --target cpu --json")
    assert [[op["module"] for op in each["ops"]] for each in found["origins"]] == [["first"], ["second"]]


def test_a_trace_is_short_unless_more_is_asked_for(dawn):
    short, whole = (dawn(f"trace net second --target cuda:sm_80 {more}").splitlines() for more in ("", "--all"))
    assert 150 < len(short) <= 200 < len(whole)
    assert {line.split(":")[0] for line in short if line[0] == "─"} == {
        line.split(":")[0] for line in whole if line[0] == "─"
    }


@pytest.mark.parametrize("line", ["show net codegen --op 2", "ops net", "trace net 2", "diff first first"])
def test_reading_loads_no_compiler(store, line):
    command = [sys.executable, "-c", LOADED, *line.split(), "--store", store.files.url]
    done = subprocess.run([*command, *["--target=cpu"] * ("net" in line)], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 []", done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trace net secnd", "did you mean 'second'"),
        ("trace net 0", "the ids 1 to"),
        ("trace net 000000000001999", "the ids 1 to"),
        ("trace net 2 --part dialect", "every part"),
        ("trace net llvm:9 --stage linalg", "leave out --stage"),
        ("trace net net.py:2", "the nearest line that has one is 10"),
        ("trace net nett.py:12", "did you mean 'net.py'"),
        ("trace net llvm:999999", "has no line"),
        ("trace net link:1", "is not code"),
        ("trace net 2 --stage link", "unknown stage"),
    ],
)
def test_what_is_not_there_is_one_line(dawn, line, message):
    assert message in dawn(f"{line} --target cpu", status=2)


def test_only_a_register_move_inherits_its_neighbours_origin():
    text = "\t.loc\t1 4 0\n\tvaddps\t%ymm0, %ymm1, %ymm2\n"
    text += "\t.loc\t1 0 0\n\tvmovaps\t%ymm2, %ymm3\n\tvmulps\t%ymm3, %ymm3, %ymm3\n"
    read = [(line.places, line.is_inherited) for line in lines.read(text, Language.ASSEMBLY) if line.is_code]
    assert read == [((4,), False), ((4,), True), ((), False)]


def test_every_op_of_the_linalg_has_an_origin_and_so_has_a_split():
    seq = torch.export.Dim("seq", max=99)
    compiled = check(lambda x: torch.mul(*x.split(4, 1)) * 2 + 2, torch.randn(5, 8), dynamic_shapes=({0: seq},))
    code = [line for line in lines.read(compiled.text("linalg.ir"), Language.MLIR) if line.is_code]
    assert [line.text.split()[0] for line in code if not line.places] == ["return"]


def test_an_op_that_is_printed_on_several_lines_has_them_all():
    mapped = '    %1 = linalg.map ins(%0) outs(%0)\n      (%in: f32) {\n        linalg.yield %in loc("op":2:0)\n'
    read = lines.read(mapped + '      } loc("op":2:0)\n    return %1 loc("op":3:0)\n', Language.MLIR)
    assert [line.places for line in read] == [(2,), (2,), (2,), (2,), (3,)]
    assert [line.number for line in read if line.is_code] == [1, 3, 5]
    product = "\t.loc\t1 4 0\n\tmma.sync.aligned\n\t\t{%r1, %r2},\n\t\t{%r3};\n$L__tmp0:\n"
    assert [line.number for line in lines.read(product, Language.ASSEMBLY) if line.places] == [2, 3, 4]


def test_a_line_of_an_edit_that_has_no_location_is_taken_for_no_ops(dawn, tmp_path):
    (kernel,) = dawn(f"ops net {SQRT} --target cpu --json")[0]["kernels"]
    text = dawn(f"show net schedule --kernel {kernel} --target cpu")
    # On one line, the root's place in this text is the first of the kernel's positions.
    (tmp_path / "edited").write_text(re.sub(r"(math\.sqrt.*) loc\(.*", r"\1", text).replace("\n", " "))
    dawn(f"rerun net --target cpu --from schedule --kernel {kernel} --ir edited --to codegen --name mine")
    for stage in ("llvm", "codegen"):
        shown = dawn(f"show net {stage} --kernel {kernel} --run mine").splitlines()
        number = next(n for n, line in enumerate(shown, 1) if "sqrt" in line and line[0].isspace())
        assert dawn(f"trace net {stage}:{number} --kernel {kernel} --run mine --json")["origins"] == []
