"""The commands that read a store, and every way of asking for something that is not there."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
import typer.main

import dawn_dist
from dawn_dist.artifacts.runs import ModelRequest, RunOptions
from dawn_dist.artifacts.store import Store
from dawn_dist.cli import main
from dawn_dist.cli.commands import app
from dawn_dist.stages.pipeline import PIPELINE
from tests.cli.sandbox import FOREIGN
from tests.deployment.commands import check_dawn

X = torch.linspace(0.5, 2, 24).reshape(3, 8)
COMMANDS = tuple(typer.main.get_command(app).commands)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(8, 5)

    def forward(self, x):
        return self.linear(torch.exp(torch.sqrt(x)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("commands")
    (made / "models.py").write_text("def build(): ...\n")
    (made / "zoo.toml").write_text('[models.mine]\nsource = "models.py:build"\n')
    (made / "typo.toml").write_text('[models.mine]\nsorce = "models.py:build"\n')
    (made / "target.toml").write_text('targets = ["cpu:x68-64-v3"]\n[models.mine]\nsource = "models.py:build"\n')
    (made / "broken.toml").write_text("[models.mine\n")
    (made / "future").mkdir()
    (made / "future/dawn-store.json").write_text('{"format": 99}')
    with pytest.raises(dawn_dist.CompileError, match="cannot run here"):
        dawn_dist.compile(Net(), (X,), target=FOREIGN, store=made / ".dawn")
    dawn_dist.compile(Net(), (X,), store=made / ".dawn")
    return made


@pytest.fixture
def dawn(folder, monkeypatch, capfdbinary):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("DAWN_STORE", raising=False)

    def call(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        out, err = (stream.decode("latin-1") for stream in capfdbinary.readouterr())
        assert ended.value.code == status, err
        return subprocess.CompletedProcess(line, status, out, err)

    return call


def op_id(dawn, kind):
    ops = json.loads(dawn("show Net import --part ops").stdout)["ops"]
    return next(op["id"] for op in ops if op["kind"].startswith(f"aten.{kind}."))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compil zoo.toml", "'compile'"),
        ("compile zoo.toml --targt cpu", "did you mean '--target'"),
        ("compile zoo.toml --target cpu:arch64", "did you mean 'cpu:aarch64'"),
        ("compile zoo.toml --to linlag", "did you mean 'linalg'"),
        ("compile zoo.toml --require verfied", "did you mean 'verified'"),
        ("compile zoo.toml --require verified --to link", "cannot be met"),
        ("compile zoo.toml --require compiled --to linalg", "cannot be met"),
        ("compile zoo.toml --only mien", "did you mean 'mine'"),
        ("compile zoo.toml --name a~1", "cannot name a run"),
        ("compile zoo.toml --store memory://zoo", "worker processes"),
        ("compile zoo.toml --store future", "format 99"),
        ("compile zoo.toml --store zoo.toml", "the store zoo.toml"),
        ("compile zoo.toml --store nonesuch://zoo", "nonesuch"),
        ("compile zo.toml", "zoo.toml"),
        ("compile target.toml", "did you mean 'cpu:x86-64-v3'"),
        ("compile modles.py:build", "did you mean 'models.py'"),
        ("compile models.py:biuld", "did you mean 'build'"),
        ("compile typo.toml", "did you mean 'source'"),
        ("compile broken.toml", "broken.toml:1: not valid TOML"),
        ("compile", "SOURCE"),
        ("runs --store absent", "there is no store"),
        ("runs --limit none", "--limit"),
        ("status nightly", "unknown run 'nightly'"),
        ("resume nightly", "unknown run 'nightly'"),
        ("show Nett", "did you mean 'Net'"),
        ("show Net codgen", "did you mean 'codegen'"),
        ("show Net llvm --part dialec", "did you mean 'dialect'"),
        ("show Net llvm --kernel xyz", "unknown kernel"),
        ("show Net linalg --kernel a", "whole model"),
        ("show Net linalg --op 9999", "unknown op"),
        ("show Net link --op 1", "needs code"),
        ("show Net codegen --part binary", "--kernel"),
        ("show Net --part ir", "need a STAGE"),
        ("show Net --target cup", "did you mean 'cpu'"),
        (f"show Net verify --target {FOREIGN}", "this machine"),
        (f"bench Net --target {FOREIGN}", "cannot run here"),
        ("bench Net --threads 0", "threads"),
        ("export Net", "--output"),
        (f"export Net -o net.dawn --target cpu --target={FOREIGN}", "--target is given 2 times"),
        ("export Net -o net.dawn --output other.dawn", "--output is given 2 times"),
        (
            "rerun Net --from llvm --target cpu --set llvm.first=cse --set llvm.first=sccp",
            "llvm.first is given 2 times",
        ),
        ("status first --run second", "the run is given twice"),
        ("resume first --run second", "the run is given twice"),
        ("triage first --run second", "the run is given twice"),
        ("compile zoo.toml --time-limit 5m --time-limit 1h", "twice"),
        ("compile zoo.toml --memory-limit llvm=1G --memory-limit llvm=2G", "twice"),
        ("export Net -o absent/net.dawn", "cannot write"),
        ("export Net -o .", "it is a folder"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(dawn, line, message):
    done = dawn(line, status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert message in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_no_option_drops_one_of_two_values(dawn, command):
    parameters = typer.main.get_command(app).commands[command].params
    options = [each for each in parameters if each.param_type_name == "option" and not each.is_flag]
    required = [each for each in parameters if each.required]
    needed = [word for each in required for word in ([each.opts[0], "x"] if each in options else ["x"])]
    assert options
    for option in options:
        twice = [option.opts[0], "1", option.opts[0], "2"]
        if option.multiple:
            assert list(check_dawn(["dawn", command, *needed, *twice])[option.name]) == ["1", "2"]
        else:
            assert f"{option.opts[0]} is given 2 times" in dawn(" ".join([command, *twice]), status=2).stderr


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_has_an_example_that_the_command_takes(dawn, command):
    (example,) = re.findall(rf"Example: (dawn {command}.*)", dawn(f"{command} --help").stdout)
    check_dawn(shlex.split(example))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("dawn re", "resume rerun repro"),
        ("dawn compile zoo.toml --ta", "--target"),
        ("dawn compile zoo.toml --target cuda", "cuda:sm_80 cuda:sm_90"),
        ("dawn show N", "Net"),
        ("dawn show --store absent N", ""),
        ("dawn show Net li", "linalg link"),
        ("dawn show Net --run a --run b li", "linalg link"),
    ],
)
def test_the_shell_is_offered_commands_options_and_values(dawn, monkeypatch, typed, offered):
    monkeypatch.setenv("_DAWN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    assert dawn("").stdout.split() == offered.split()


def test_bash_completes_with_the_script_that_dawn_prints(tmp_path):
    (tmp_path / "dawn").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m dawn_dist "$@"\n')
    (tmp_path / "dawn").chmod(0o755)
    script = """
        PATH=$PWD:$PATH
        dawn --show-completion > script && source script
        read -r _ _ _ _ function _ < <(complete -p dawn)
        COMP_WORDS=(dawn doc) COMP_CWORD=1
        $function dawn && echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True) == "doctor\n"


def test_the_version_is_the_packages(dawn):
    assert dawn("--version").stdout == f"dawn {version('dawn-dist')}\n"


def test_help_and_reading_load_no_heavy_library(folder):
    script = "import atexit, sys, dawn_dist.cli; atexit.register(lambda: print(*sys.modules)); dawn_dist.cli.main()"

    def loaded(*arguments):
        done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, check=True)
        return set(done.stdout.decode().splitlines()[-1].split())

    assert not loaded("--help") & {"fsspec", "msgspec", "numpy", "rich"}
    assert not loaded("show", "Net", "codegen") & {"ray", "torch", "torch_mlir", "llvmlite", "numpy"}


def test_a_runtime_alone_says_so_even_where_typer_is_installed(folder):
    script = "import sys; sys.modules['msgspec'] = None; from dawn_dist.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "runs"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert done.stderr.startswith("dawn: msgspec is not installed, so Dawn can only load programs")


def test_status_and_runs_agree(dawn):
    status, listed = json.loads(dawn("status --json").stdout), json.loads(dawn("runs --json").stdout)
    assert [run["jobs"] for run in listed] == [{"verified": 1}, {"compiled": 1}]
    assert status["run"] == listed[0]["run"]
    expected = {"model": "Net", "target": "cpu", "status": "verified", "failed_stage": None, "error": None}
    assert expected.items() <= status["results"][0].items()
    assert re.search(rf"Net +{FOREIGN} +compiled", dawn(f"status {listed[1]['run']}").stdout)


def test_show_prints_every_part_that_it_lists(dawn):
    entries = json.loads(dawn("show Net --json").stdout)
    assert {entry["stage"] for entry in entries} == {stage.name for stage in PIPELINE}
    for entry in (entry for entry in entries if entry["part"] != "binary"):
        shown = json.loads(dawn(f"show Net {entry['stage']} --part {entry['part']} --json").stdout)
        assert (len(shown), sum(len(item["text"]) for item in shown)) == (entry["count"], entry["size"])


def test_show_takes_the_target_asked_for_and_says_which_run(dawn):
    older = json.loads(dawn("runs --json").stdout)[1]["run"]
    kernel = json.loads(dawn(f"kernels Net --target {FOREIGN} --json").stdout)[0]["id"]
    done = dawn(f"show Net codegen --part binary --kernel {kernel[:8]} --target {FOREIGN}")
    assert older in done.stderr
    assert (done.stdout[:4], ord(done.stdout[18])) == ("\x7fELF", 183 if FOREIGN == "cpu:aarch64" else 62)


@pytest.mark.parametrize("stage", ["import", "linalg", "partition"])
def test_an_ops_slice_has_that_op_and_not_its_neighbour(dawn, stage):
    for mine, other in (("sqrt", "exp"), ("exp", "sqrt")):
        text = dawn(f"show Net {stage} --op {op_id(dawn, mine)}").stdout
        assert re.search(rf"(math|aten)\.{mine} ", text)
        assert not re.search(rf"(math|aten)\.{other} ", text)


@pytest.mark.parametrize("stage", ["schedule", "llvm"])
def test_an_op_is_followed_into_its_kernel(dawn, stage):
    assert "sqrt" in dawn(f"show Net {stage} --op {op_id(dawn, 'sqrt')}").stdout
    assert "sqrt" not in dawn(f"show Net {stage} --op {op_id(dawn, 'exp')}").stdout


def test_kernels_add_up_to_the_run(dawn):
    kernels, counts = json.loads(dawn("kernels Net --json").stdout), json.loads(dawn("status --json").stdout)["kernels"]
    assert (len(kernels), sum(kernel["launches"] for kernel in kernels)) == (counts["unique"], counts["launches"])
    assert {"id", "class", "launches", "ops", "vectorized", "registers", "spills"} <= set(kernels[0])
    assert any(op_id(dawn, "sqrt") in kernel["ops"] for kernel in kernels)
    assert all(kernel["id"] in dawn("kernels Net").stdout for kernel in kernels)


def test_an_exported_program_matches_pytorch(dawn, tmp_path):
    dawn(f"export Net -o {tmp_path}/net.dawn")
    np.testing.assert_allclose(dawn_dist.load(tmp_path / "net.dawn")(X.numpy()), Net()(X).detach().numpy(), atol=1e-5)


def test_bench_times_the_program(dawn):
    latency = json.loads(dawn("bench Net --seconds 0.05 --threads 1 --json").stdout)["latency"]
    assert 0 < latency["minimum_ms"] <= latency["median_ms"] <= latency["maximum_ms"]
    assert latency["threads"] == 1


def test_a_damaged_blob_is_status_1(dawn, folder, tmp_path):
    shutil.copytree(folder / ".dawn", tmp_path / "copy")
    for blob in (tmp_path / "copy/blobs").glob("*/*"):
        blob.write_bytes(b"")
    assert "missing or damaged" in dawn(f"show Net linalg --store {tmp_path}/copy", status=1).stderr


def test_names_stay_text_and_several_targets_need_a_choice(dawn, tmp_path):
    name = "[bold]net:smile:"
    Store.create(str(tmp_path)).runs.start(
        RunOptions(), (ModelRequest(name, {}, ("cpu", FOREIGN)), ModelRequest("\x1b[2J", {}, ("cpu",)))
    )
    table = dawn(f"status --store {tmp_path}").stdout
    assert name in table
    assert "\x1b" not in table
    assert "choose one with --target" in dawn(f"show {name} --store {tmp_path}", status=2).stderr


@pytest.mark.parametrize("line", ["show Net llvm", "kernels Net", "status --json"])
def test_a_broken_pipe_is_quiet(folder, line):
    command = [sys.executable, "-m", "dawn_dist", *line.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert not re.search("Traceback|Broken|Exception", process.stderr.read())
    assert process.returncode == 141
