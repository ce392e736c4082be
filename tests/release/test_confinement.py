"""No name in a zoo, a checkpoint, a store or an exported program leads Dawn out of its folders."""

import json
import zipfile
from pathlib import Path

import pytest

import dawn_dist
from dawn_dist.artifacts import gc
from dawn_dist.artifacts.files import StoreError
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.store import Store
from dawn_dist.errors import DawnError, StageError, UsageError
from dawn_dist.frontends.config.zoo import read_models
from dawn_dist.frontends.deps.mirror import Mirror, Shipment
from dawn_dist.frontends.hub import checkpoint
from dawn_dist.plan.model import DType
from tests import onnx_models
from tests.cli.sandbox import Sandbox
from tests.formats import files


@pytest.fixture
def store(tmp_path):
    return Store.open(str(files.unpacked("store-1.tar.xz", tmp_path)))


def test_the_names_of_a_model_and_a_run_never_become_paths(tmp_path):
    (folder := tmp_path / "a/b/c").mkdir(parents=True)
    onnx_models.save(folder, "(float[4] x) => (float[4] y) { y = Relu(x) }")
    name, sandbox = "../../../../up", Sandbox([], folder)
    (folder / "zoo.toml").write_text(f'[models."{name}"]\nsource = "model.onnx"\n')
    sandbox.json("compile", "zoo.toml", "--name", name)
    sandbox.json("export", name, "--run", name, "-o", "model.dawn")
    outside = {path.name for path in tmp_path.rglob("*") if path.is_file() and folder / ".dawn" not in path.parents}
    assert outside == {"model.onnx", "zoo.toml", "model.dawn"}
    assert not list(tmp_path.rglob("up"))


@pytest.mark.parametrize("source", ["hf:a/b@../../c", "hf:a/b/../../c.onnx", "hf:a/b/c.onnx@../d"])
def test_a_hub_name_stays_in_its_repository(tmp_path, source):
    with pytest.raises(UsageError, match="is not hf:org/name"):
        read_models([source], base=tmp_path)


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors"])
def test_a_checkpoints_shards_stay_in_its_folder(tmp_path, shard):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(StageError, match="outside the checkpoint's folder"):
        checkpoint.load_checkpoint(tmp_path, None, DType.F32)


def test_a_digest_that_is_a_path_reads_nothing(store, tmp_path):
    (tmp_path / "beside").write_text("private")
    for name in ("../beside", "../../beside", str(tmp_path / "beside")):
        with pytest.raises(StoreError):
            store.blobs.get(name)
    for use in (store.files.read, store.files.delete, lambda name: store.files.write(name, b"")):
        with pytest.raises(StoreError, match="leads outside the store"):
            use("runs/../../beside")
    assert (tmp_path / "beside").read_text() == "private"


def test_nothing_is_written_or_collected_through_a_link(store, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / ("0" * 64)).write_text("private")
    Path(store.files.url, "blobs/00").symlink_to(outside)
    with pytest.raises(StoreError, match="is a link"):
        store.files.write("blobs/00/new", b"")
    gc.collect(store, Keep(last=1))
    assert [path.name for path in outside.iterdir()] == ["0" * 64]


def test_a_programs_members_are_never_unpacked_or_looked_for_outside(tmp_path):
    (folder := tmp_path / "inside").mkdir()
    with zipfile.ZipFile(files.KEPT / "net-1.dawn") as kept, zipfile.ZipFile(folder / "net.dawn", "w") as changed:
        manifest = json.loads(kept.read("manifest.json"))
        (tmp_path / "program").write_bytes(kept.read(f"blobs/{manifest['program']}"))
        for name in set(kept.namelist()) - {"manifest.json"}:
            changed.writestr(name, kept.read(name))
        changed.writestr("../planted", "")
        changed.writestr("manifest.json", json.dumps(manifest | {"program": "../../program"}))
    with pytest.raises(DawnError):
        dawn_dist.load(folder / "net.dawn")
    assert {path.name for path in tmp_path.rglob("*")} == {"inside", "net.dawn", "program"}


def test_a_shipped_file_stays_under_the_workers_copy(tmp_path):
    assert Path(Mirror(str(tmp_path), Shipment((), ()), bytes).inside("/a/../../../b")) == tmp_path / "b"
