"""Imports as on a worker that cannot see the source. `tests/mixed` has workers that really cannot."""

import os
import struct
import sys
import time
from dataclasses import replace

import pytest

from dawn_dist.artifacts.records import Record
from dawn_dist.frontends.deps import reads
from dawn_dist.frontends.deps.reads import Reads
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan.model import Weights
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.cluster import source_sync
from dawn_dist.scheduler.cluster.projects import Project
from dawn_dist.scheduler.executors import InProcess
from tests.frontends.imports import write
from tests.scheduler.checkpoints import save_bert

NET = """\
import importlib, os, pathlib, torch
import helper

class Net(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor([float(scale)]))

    def forward(self, x):
        return helper.act(x) * self.scale

def build():
    here = pathlib.Path(__file__).parent
    return Net({scale}), (torch.ones(3),)
"""
FILES = {
    "zoo/zoo.toml": '[models.net]\nsource = "net.py"\n',
    "pyproject.toml": "",
    "zoo/helper.py": "from deep.inner import act\n",
    "zoo/deep/__init__.py": "",
    "zoo/deep/inner.py": "from . import leaf\n\ndef act(x):\n    return leaf.act(x)\n",
    "zoo/deep/leaf.py": "def act(x):\n    return x.relu()\n",
    "zoo/leaf/__init__.py": "'never-read'",
    "zoo/late.py": "SCALE = 2\n",
    "zoo/data/scale.txt": "3",
    "zoo/secret.env": "never-read",
    **{f"zoo/shards/{n}.txt": str(n) for n in range(40)},
    "zoo/shards/key.txt": "never-read",
    "zoo/keys/account.json": "never-read",
    "beside/scale.txt": "4",
    "library/shared.py": "SCALE = 6\n",
}
SCALES = {
    "imports": "1",
    "a module named at run time": "importlib.import_module('la' + 'te').SCALE",
    "a file": "open('data/scale.txt').read()",
    "a file outside the folder": "(here / '..' / 'beside/scale.txt').read_text()",
    "a file's size": "os.path.getsize(here / 'keys/account.json')",
    "a missing file": "5 if os.path.exists('data/none.txt') else 7",
    "a look at every file": "sum(path.is_file() for path in here.iterdir()) + os.path.exists('secret.env')",
    "sizes in a listing": "sum(entry.stat().st_size for entry in os.scandir('shards'))",
    "a listing": "len(list((here / 'shards').glob('*.txt')))",
    "a series": "sum(int(open(f'shards/{n}.txt').read()) for n in range(40))",
    "the search path": "__import__('shared').SCALE",
}


class Apart(InProcess):
    is_remote = True

    def __init__(self):
        super().__init__()
        self.needs = []

    async def run(self, task, needs):
        self.needs.append(needs)
        chains = tuple(replace(chain, hints={**chain.hints, "anchor": "another machine's"}) for chain in task.chains)
        return await super().run(replace(task, chains=chains), needs)


@pytest.fixture
def files(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)


def imported(store, source, executor, **options):
    order = run_options.make([source], to="import", **options)
    snapshot = driver.drive(store, order, run_options.read(order), executor).snapshot
    (job,) = snapshot.jobs
    return job.failure or store.pinned(job.products.pins["import"], Record), snapshot.counts.executed


def outputs(record):
    return record.parts | {"reads": None}


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("case", SCALES)
def test_a_shipped_source_imports_as_it_does_in_place_and_is_then_a_hit(store, tmp_path, monkeypatch, case):
    monkeypatch.syspath_prepend(tmp_path / "library")
    (tmp_path / "zoo/net.py").write_text(NET.format(scale=SCALES[case]))
    shipped, executed = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
    assert (isinstance(shipped, Record), executed) == (True, 1), shipped
    assert imported(store, f"{tmp_path}/zoo/zoo.toml", Apart()) == (shipped, 0)
    assert not any("dawn-mirror" in entry.path for entry in store.part(shipped, "reads", Reads).entries)
    assert not any(b"never-read" in path.read_bytes() for path in (tmp_path / "store/blobs").glob("*/*"))

    in_place = NET.format(scale=SCALES[case]).replace(
        "import helper", f"import helper, sys; sys.path += {sys.path[:1]}"
    )
    (tmp_path / "zoo/net.py").write_text(in_place)
    local, executed = imported(store, f"{tmp_path}/zoo/zoo.toml", InProcess())
    assert (outputs(local), executed) == (outputs(shipped), 1)


@pytest.mark.usefixtures("files")
def test_an_edit_to_any_shipped_file_or_a_new_one_imports_again(store, tmp_path):
    scale = f"float({SCALES['a file']}) + ({SCALES['a missing file']}) + {SCALES['a listing']}"
    (tmp_path / "zoo/net.py").write_text(NET.format(scale=scale))
    seen = [imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())[0].parts]
    edits = {"data/scale.txt": "9", "data/none.txt": "", "shards/new.txt": "", "deep/leaf.py": "act = abs\n"}
    for name, text in edits.items():
        (tmp_path / "zoo" / name).write_text(text)
        seen.append(imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())[0].parts)
    assert len({(parts["weights"], parts["ir"]) for parts in seen}) == len(edits) + 1


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(("pattern", "age"), [("*/w", "getmtime"), ("*", "getmtime"), ("*", "getctime")])
def test_a_worker_takes_the_checkpoint_that_is_the_latest_on_the_driver(store, tmp_path, pattern, age):
    latest = f"max(here.glob('runs/{pattern}'), key=os.path.{age})"
    (tmp_path / "zoo/net.py").write_text(NET.format(scale=f"open(str({latest}).removesuffix('/w') + '/w').read()"))
    files = {number: write(tmp_path / f"zoo/runs/{number}/w", str(number)) for number in (1, 2, 3)}
    for number in (2, 1):
        time.sleep(0.02)
        os.utime(files[number])
        os.utime(files[number].parent)
        record, _ = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
        assert store.blobs.get(store.part(record, "weights", Weights).blobs[0]) == struct.pack("f", number)
    assert imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())[1] == 0


@pytest.mark.usefixtures("files")
def test_a_failure_names_the_drivers_paths(store, tmp_path):
    (tmp_path / "zoo/net.py").write_text(NET.format(scale="open(here / 'data/none.txt').read()"))
    failure, _ = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
    assert f"{tmp_path}/zoo/net.py:14: FileNotFoundError" in failure.message
    assert "dawn-mirror" not in failure.message + failure.output


@pytest.mark.usefixtures("files")
def test_a_worker_never_reads_a_placeholder_whoever_opens_it(store, tmp_path):
    scale = f"__import__('subprocess').check_output('cat data/scale.txt | tee -a {tmp_path}/seen', shell=True)"
    (tmp_path / "zoo/net.py").write_text(NET.format(scale=scale))
    shipped, _ = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
    assert (isinstance(shipped, Record), (tmp_path / "seen").read_text()) == (True, "3")


@pytest.mark.usefixtures("files")
def test_importing_again_ships_only_the_models_own_files_and_never_a_token(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "zoo/data"))
    (tmp_path / "zoo/data/token").write_text("hf_made_up_never-read")
    (tmp_path / "settings.ini").write_text("never-read")
    scale = f"len(open('{tmp_path}/zoo/data/token').read() + open('{tmp_path}/settings.ini').read())"
    for executor, more in ((InProcess(), ""), (Apart(), "+ 1"), (Apart(), "+ 2")):
        (tmp_path / "zoo/net.py").write_text(NET.format(scale=f"{scale} + int({SCALES['a file']}) {more}"))
        record, executed = imported(store, f"{tmp_path}/zoo/zoo.toml", executor)
        assert (isinstance(record, Record), executed) == (True, 1), record
    assert len(executor.needs) == 2  # The file that it was sent before goes with the source.

    (tmp_path / "zoo/net.py").write_text(NET.format(scale="len(open('data/token').read())"))
    failure, _ = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
    assert f"{tmp_path}/zoo/data/token, and credentials are never sent" in failure.message
    assert not any(b"never-read" in path.read_bytes() for path in (tmp_path / "store/blobs").glob("*/*"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("work/repo/zoo/weights.npy", None),
        ("work/repo/data/weights.npy", None),
        ("work/library/layers.py", None),
        ("work/shared/weights.npy", None),
        ("work/repo/.cache/named.npy", None),
        ("account.json", "outside the model's project"),
        ("work/other/password.txt", "outside the model's project"),
        ("work/repo/zoo/link", "outside the model's project"),
        ("work/repo/zoo/.npmrc", "hidden"),
        ("work/repo/.git/config", "hidden"),
        ("work/shared/.vault/key", "hidden"),
        ("work/repo/zoo/cache/token", "credentials"),
        ("work/repo/zoo/account.json", "credentials"),
        ("work/repo/zoo/deploy.pem", "credentials"),
    ],
)
def test_a_models_own_files_are_those_of_its_project_and_those_that_are_named(tmp_path, monkeypatch, name, expected):
    repository = tmp_path / "work/repo"
    for each in (".git/HEAD", "work/repo/.git/HEAD", "elsewhere", name):
        write(tmp_path / each, "-----BEGIN RSA PRIVATE KEY-----" if each.endswith(".pem") else "")
    if name.endswith("link"):
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to(tmp_path / "elsewhere")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "~/work/repo/zoo/account.json")
    monkeypatch.setenv("TOKENIZER_FILE", f"{repository}/zoo/weights.npy")
    monkeypatch.setenv("DAWN_SEND", f"~/work/shared:{repository}/.cache/named.npy")
    source = Source(Kind.PYTHON, f"{repository}/zoo/net.py", function="build", folder=str(tmp_path))
    refusal = Project(source).refusal(tmp_path / name)
    assert expected in refusal if expected else refusal is None


@pytest.mark.usefixtures("files")
def test_a_file_outside_the_project_is_sent_only_when_it_is_named(store, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").unlink()
    (tmp_path / "beside/scale.txt").write_text("4 never-read")
    (tmp_path / "zoo/net.py").write_text(NET.format(scale="open('../beside/scale.txt').read(1)"))
    failure, _ = imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())
    assert f"add {tmp_path}/beside/scale.txt to DAWN_SEND" in failure.message
    assert not any(b"never-read" in path.read_bytes() for path in (tmp_path / "store/blobs").glob("*/*"))
    monkeypatch.setenv("DAWN_SEND", str(tmp_path / "beside"))
    assert isinstance(imported(store, f"{tmp_path}/zoo/zoo.toml", Apart())[0], Record)


def test_a_checkpoint_goes_without_its_training_state_and_reserves_memory_by_its_size(store, tmp_path):
    save_bert(tmp_path / "bert", 0)
    (tmp_path / "bert/optimizer.pt").write_text("never-read")
    executor = Apart()
    shipped, _ = imported(store, f"hf:{tmp_path}/bert", executor)
    assert executor.needs[0].memory == (512 << 20) + 3 * (tmp_path / "bert/model.safetensors").stat().st_size
    assert not any(b"never-read" in path.read_bytes() for path in (tmp_path / "store/blobs").glob("*/*"))
    assert imported(store, f"hf:{tmp_path}/bert", Apart())[1] == 0
    assert outputs(imported(store, f"hf:{tmp_path}/bert", InProcess(), refresh=True)[0]) == outputs(shipped)


def test_a_worker_that_found_another_file_at_a_whole_path_is_found_out(tmp_path):
    path = tmp_path / "width.txt"
    path.write_text("24")
    here, later = replace(reads.look(str(path)), stamp="another machine's"), time.time() + 1
    found = {
        "nothing": reads.PathState(str(path), reads.Found.NOTHING),
        "other bytes": replace(here, digest="0" * 64),
        "the same": replace(here, digest=reads.file_digest(str(path))),
        "its own": replace(here, path=f"{path}.absent", digest="0" * 64),
    }
    caught = [name for name, entry in found.items() if source_sync.unseen(Reads((entry,)), later)]
    assert caught == ["nothing", "other bytes"]
