"""What becomes of a folder's models as the folder changes."""

import itertools
import os

import pytest

from dawn_dist.artifacts.records import Status
from dawn_dist.artifacts.store import Store
from dawn_dist.scheduler import driver, run_options
from dawn_dist.scheduler.executors import InProcess
from tests import onnx_models
from tests.frontends.imports import write

RELU = "(float[4] x) => (float[4] y) { y = Relu(x) }"


def names(store, argument):
    """By location, as a run would record them."""
    order = run_options.make([str(argument)])
    models = run_options.read(order, store.runs)
    store.runs.start(order, models)
    assert len({model.name for model in models}) == len(models)
    return {model.options["location"]: model.name for model in models}


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_no_name_changes_in_whichever_order_a_folder_gains_its_files(tmp_path, pattern):
    files = ("deep/a.onnx", "deep/a.mlir", "deep/a/config.json", "b.onnx")
    for number, order in enumerate(itertools.permutations(files)):
        store, folder, before = Store.create(str(tmp_path / f"store{number}")), tmp_path / str(number), {}
        for file in order:
            write(folder / file, "")
            if file.endswith("json"):
                write((folder / file).with_name("model.safetensors"), "")
            now = names(store, f"{folder}{pattern}")
            assert now.items() > before.items(), order
            before = now
        assert {"deep/a", "b"} < set(before.values())


def test_what_cannot_be_read_in_a_folder_fails_alone(store, tmp_path):
    (folder := tmp_path / "models").mkdir()
    onnx_models.save(folder, RELU)
    (folder / "gone.onnx").symlink_to("removed")
    (folder / "loop.onnx").symlink_to("loop.onnx")
    os.mkfifo(folder / "pipe.onnx")
    write(folder / os.fsdecode(b"mod\xe8le.onnx"), "")
    order = run_options.make([str(folder)], to="import")
    driver.drive(store, order, run_options.read(order), InProcess())
    jobs = {job.model: job for job in store.runs.find(None).snapshot.jobs}
    assert jobs.pop("model").status is Status.COMPILED
    causes = {"gone": "No such file", "loop": "symbolic links", "pipe": "a pipe", r"mod\xe8le": "not UTF-8"}
    assert jobs.keys() == causes.keys()
    for name, job in jobs.items():
        assert (causes[name] in job.failure.message, job.failure.unexpected) == (True, False)


def test_a_name_that_its_source_no_longer_has_exports_nothing_stale(store, dawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx_models.save(tmp_path, RELU)
    write(tmp_path / "zoo.toml", '[models.old]\nsource = "model.onnx"')
    first = dawn("compile zoo.toml --json")["run"]
    onnx_models.save(tmp_path, RELU.replace("Relu", "Abs"))
    write(tmp_path / "zoo.toml", '[models.new]\nsource = "model.onnx"')
    dawn("compile zoo.toml --to import")
    assert "since been compiled as new" in dawn("export old -o old.dawn", status=2)
    assert not (tmp_path / "old.dawn").exists()
    dawn(f"export old -o old.dawn --run {first}")
