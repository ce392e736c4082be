"""`dawn lower`, and the commands that read its runs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dawn_dist.errors import UsageError
from dawn_dist.ir.passes import pipelines
from dawn_dist.stages.lower import actions
from tests.lower.tools import TORCH_MLIR_OPT, mlir_opt

PRODUCT = """\
memref.global "private" constant @table : memref<2xi32> = dense_resource<bits>
func.func @product(%a: memref<4x8xf32>, %b: memref<8x2xf32>, %c: memref<4x2xf32>) {
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x2xf32>) outs(%c : memref<4x2xf32>)
  "mine.note"() {text = "} loc(#loc1) \\22op\\22:9:9 <b>"} : () -> () loc("notes.py":7:1)
  return
}
{-# dialect_resources: { builtin: { bits: "0x040000000100000002000000" } } #-}
"""
SUMS = """\
func.func @sums(%x: i32, %y: i32) -> (i32, i32) {
  %one = arith.constant 1 : i32
  %two = arith.constant 2 : i32
  %a = arith.addi %x, %one : i32
  %b = arith.addi %a, %two : i32
  %c = arith.muli %y, %one : i32
  %d = arith.subi %c, %x : i32
  return %b, %d : i32, i32
}
"""
PLUGIN = """
import os
from torch_mlir.dialects import arith
from dawn_dist import plugins

@plugins.pattern("mine", "arith.subi")
def subtract_backwards(op, rewriter):
    print("at <b>", op.name)
    rewriter.replace_op(op, [arith.xori(op.rhs, op.lhs)])
    return True

@plugins.pattern("faulty", "arith.addi")
def divide(op, rewriter):
    return 1 / 0

plugins.mlir_pass("crash")(lambda module: os.abort())
plugins.mlir_pass("tell")(lambda module: print(open("told.txt").read(), os.environ.get("MY_TOKEN")))
"""


@pytest.fixture(autouse=True)
def files(here):
    for name, text in {"product.mlir": PRODUCT, "sums.mlir": SUMS, "mine.py": PLUGIN}.items():
        Path(name).write_text(text)


def executed(dawn, line):
    return dawn(f"lower {line} --json")["stages"]["executed"]


def steps(dawn, line):
    (replay,) = dawn(f"passes {line} --json")
    return replay["steps"]


def rows(step, mark):
    return [row["text"].strip() for hunk in step["hunks"] for row in hunk if row["mark"] == mark]


@pytest.mark.parametrize(
    ("pipeline", "passes"),
    [
        ("cse, canonicalize{a=1 b=x,y}", ["cse", "canonicalize{a=1 b=x,y}"]),
        ("builtin.module(a,func.func(b,c{p=d(e,f)}))", ["a", "func.func(b)", "func.func(c{p=d(e,f)})"]),
        ('gpu.module(gpu.func(a{s="},("})),b', ['gpu.module(gpu.func(a{s="},("}))', "b"]),
    ],
)
def test_a_pipeline_is_cut_into_passes_that_keep_their_nesting(pipeline, passes):
    assert list(pipelines.passes(pipeline)) == passes


@pytest.mark.parametrize(
    "pipeline", ["", "builtin.module()", "cse)", "f(cse", "a{", "--cse", "a b", "f(" * 999 + ")" * 999]
)
def test_a_malformed_pipeline_is_refused(pipeline):
    with pytest.raises(UsageError):
        pipelines.passes(pipeline)


def test_ops_keep_their_origins_and_the_file_its_contents(dawn):
    dawn("lower product.mlir --pipeline convert-linalg-to-affine-loops,affine-loop-tile,lower-affine --name one")
    ops = [(op["kind"], op["module"], Path(op["source"]).name) for op in dawn("ops product --json")]
    assert ops[2:4] == [("linalg.matmul", "product", "product.mlir:3"), ("mine.note", "product", "notes.py:7")]
    sections = dawn("trace product product.mlir:3 --json")["sections"]
    assert [s["step"] for s in sections] == [None, "convert-linalg-to-affine-loops", "affine-loop-tile", "lower-affine"]
    # The multiplication was in a body that the file does not spell out.
    (line,) = [line for line in sections[-1]["lines"] if "arith.mulf" in line["text"]]
    assert dawn(f"trace product lower:{line['number']} --json")["origins"][0]["ops"][0]["kind"] == "linalg.matmul"
    last = dawn("show product lower")
    assert "0x040000000100000002000000" in last
    assert r'"} loc(#loc1) \22op\22:9:9 <b>"' in last
    assert ("affine.for" in last, "affine.for" in dawn("show product lower --step 2")) == (False, True)

    assert executed(dawn, "product.mlir --pipeline convert-linalg-to-affine-loops,lower-affine --name two") == 1
    assert dawn("diff one two --json")["changed"][0]["first_stage"] == "lower"
    assert re.search(r" - +scf.for", dawn("diff one two --model product --stage lower"))
    assert [(s["stage"], s["executed"], s["cached"]) for s in dawn("why product --json")["stages"]] == [
        ("parse", 0, 1),
        ("lower", 1, 1),
    ]
    Path("product.mlir").unlink()
    dawn("gc --keep two")
    assert (dawn("fsck --json")["clean"], len(dawn("runs --json")), len(steps(dawn, "product lower"))) == (True, 1, 2)
    commands = ("kernels", "bench", "bisect", "export -o x", "repro -o x", "rerun --from llvm")
    for line in (*(f"{command} product" for command in commands), "resume", "show product codegen"):
        assert "`dawn lower`" in dawn(line, status=2)


def test_a_pass_can_read_the_debug_scopes_that_the_one_before_put_in_the_locations(dawn):
    dawn("lower sums.mlir --pipeline convert-to-llvm,ensure-debug-info-scope-on-llvm-func,cse")
    assert "#llvm.di_subprogram" in dawn("show sums lower")
    assert "llvm.sub" in dawn("show sums lower --op arith.subi")


def test_a_lost_blob_is_made_again(dawn, store):
    dawn("lower sums.mlir --pipeline canonicalize")
    before = dawn("show sums lower")
    for blob in Path(store.files.url.removeprefix("file://")).glob("blobs/*/*"):
        if b"arith.addi" in blob.read_bytes():
            blob.unlink()
    dawn("fsck", status=1)
    assert (executed(dawn, "sums.mlir --pipeline canonicalize"), dawn("show sums lower")) == (2, before)


def test_python_patterns_are_named_and_a_failure_keeps_the_passes_before_it(dawn):
    for name, words in {"faulty": "mine.py:14: ZeroDivisionError", "crash": "SIGABRT", "cse{x=1}": "x"}.items():
        (result,) = dawn(f"lower sums.mlir --pipeline mine,{name},cse --plugin mine.py --json", status=1)["results"]
        assert (result["failure"]["step"], words in result["error"]) == (pipelines.name(name), True)
    (replay,) = dawn("passes sums lower --json")
    (step,) = replay["steps"]
    assert step["rewrites"] == [{"place": 7, "op": "arith.subi", "pattern": "subtract_backwards", "number": 1}]
    assert (step["printed"], "arith.xori" in replay["given"]) == ("at <b> arith.subi\n", True)
    (alone,) = steps(dawn, "sums lower --rewrite 1")
    assert [re.findall(r"arith\.\w+", " ".join(rows(alone, mark))) for mark in "-+"] == [["arith.subi"], ["arith.xori"]]
    assert "--step" in dawn("show sums lower", status=2)
    assert "numbered 1 to 1" in dawn("passes sums lower --rewrite 2", status=2)


def test_a_pass_runs_again_when_a_file_that_it_read_changes_and_no_secret_is_kept(dawn, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "open sesame")
    line = "sums.mlir --pipeline tell --plugin mine.py"
    Path("told.txt").write_text("first")
    assert (executed(dawn, line), executed(dawn, line)) == (2, 0)
    Path("told.txt").write_text("second")
    assert (executed(dawn, line), steps(dawn, "sums lower")[0]["printed"]) == (1, "second ***\n")


def test_bad_input_is_refused_in_one_line(dawn):
    Path("cut.mlir").write_text(SUMS[:120])
    Path("empty.mlir").touch()
    for options in ("", f"--opt {TORCH_MLIR_OPT}"):
        assert dawn(f"lower cut.mlir --pipeline cse {options} --json", 1)["results"][0]["error"].startswith("line 4: ")
    assert "wrote no IR" in dawn("lower sums.mlir --pipeline cse --opt true", status=1)
    for line, words in {
        "sum.mlir --pipeline cse": "did you mean 'sums.mlir'",
        "empty.mlir --pipeline cse": "is empty",
        "sums.mlir --pipeline cse)": "is not a pass",
        "sums.mlir --pipeline cse --opt ./sums.mlir": "no program",
        "sums.mlir --pipeline cse --opt true --plugin mine.py": "leave out",
        "sums.mlir --pipeline cse --time-limit soon": "--time-limit",
    }.items():
        assert words in (error := dawn(f"lower {line}", status=2))
        assert error.count("\n") == 1


def test_only_the_greedy_patterns_that_matched_are_named_and_reading_runs_no_tool(dawn):
    tool = Path("my-opt")
    tool.write_text(f'#!/bin/sh\nexec {TORCH_MLIR_OPT} "$@"\n')
    tool.chmod(0o755)
    subprocess.run([TORCH_MLIR_OPT, "sums.mlir", "--emit-bytecode", "-o", "sums.mlirbc"], check=True)
    line = "sums.mlirbc --pipeline canonicalize --opt ./my-opt"
    assert (executed(dawn, line), executed(dawn, line)) == (2, 0)
    tool.write_text("#!/bin/sh\ntouch ran\n")
    # Patterns are also tried on the addition that dies, and the multiplication is folded.
    (step,) = steps(dawn, "sums lower")
    assert [(each["place"], each["pattern"]) for each in step["rewrites"]] == [(5, "AddIAddConstant")]
    (alone,) = steps(dawn, "sums lower --rewrite 1")
    assert any("arith.constant 3" in row for row in rows(alone, "+"))
    assert not any("arith.muli" in row for row in rows(alone, "-"))
    assert dawn("ops sums sums.mlir:5 --json")[0]["id"] == 5
    assert "my-opt changed" in dawn("why sums")
    assert "No line is left of op 6 after canonicalize" in dawn("trace sums 6")
    assert not Path("ran").exists()
    dawn(f"lower {line}", status=1)


def test_a_change_to_a_library_of_the_tool_is_a_miss(dawn, tmp_path, monkeypatch):
    listed = subprocess.run(["ldd", TORCH_MLIR_OPT], capture_output=True, text=True, check=True).stdout
    (tmp_path / "lib").mkdir()
    library = Path(shutil.copy(re.search(r"/\S*libgcc_s\S*", listed)[0], tmp_path / "lib"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    line = f"sums.mlir --pipeline cse --opt {TORCH_MLIR_OPT}"
    assert (executed(dawn, line), executed(dawn, line)) == (2, 0)
    with library.open("ab") as file:
        file.write(b"\0")
    assert executed(dawn, line) == 2
    assert "libgcc_s" in dawn("why sums")


def test_the_search_for_greedy_matches_says_where_it_stopped():
    tries = [actions.Try(n, f"P{n}", "a.b", n, n, is_greedy=True, is_last=True) for n in range(300)]
    search = actions.Search(tries, lambda count: str(count // 2))
    found = [each.number for each, _, _ in search.matches()]
    assert (found == list(range(1, 2 * len(found), 2)), len(found) > 20, "stops after" in search.remark) == (True,) * 3


def test_mlir_opt_gives_what_it_does_alone_and_each_conversion_can_be_shown(dawn):
    tool, pipeline = mlir_opt(), "func.func(convert-linalg-to-loops),convert-scf-to-cf,finalize-memref-to-llvm"
    dawn(f"lower product.mlir --pipeline {pipeline} --opt {tool}")
    command = [tool, "--allow-unregistered-dialect"]
    direct = subprocess.check_output([*command, "product.mlir", f"--pass-pipeline=builtin.module({pipeline})"])
    assert subprocess.check_output(command, input=dawn("show product lower").encode()) == direct
    named = [each for step in steps(dawn, "product lower") for each in step["rewrites"]]
    assert [each["pattern"] for each in named if each["op"] == "scf.for"] == ["ForLowering"] * 3
    loads = [each for each in named if each["op"] == "memref.load"]
    assert [(each["place"], each["pattern"]) for each in loads] == [(3, "LoadOpLowering")] * 3
    # All three come from the one matmul.
    (alone,) = steps(dawn, f"product lower --rewrite {loads[1]['number']}")
    assert [("memref<8x2xf32>" in row) for row in rows(alone, "-")] == [True]
    assert sum("llvm.load" in row for row in rows(alone, "+")) == 1
