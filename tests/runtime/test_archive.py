import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import zipfile

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from dawn_dist.plan import codec
from dawn_dist.plan.model import Reference
from dawn_dist.runtime import archive, comparison, loading
from dawn_dist.runtime.errors import LoadError
from tests import compiling
from tests.runtime.programs import FOREIGN, HOST, TABLE, embed, embedder, embedder_inputs

INPUTS = embedder_inputs(9)


def export(path, target=HOST, read=None):
    builder = embedder(target)
    archive.write(path, builder.link(), builder.reference((INPUTS, [embed(*INPUTS)])), read or builder.blobs.get)
    return path


@pytest.fixture
def path(tmp_path):
    return export(tmp_path / "model.dawn")


def rewrite(path, changes):
    """Replaces members, or removes those given as None, and keeps the zip itself valid."""
    with zipfile.ZipFile(path) as members:
        contents = {name: members.read(name) for name in members.namelist()} | changes
    with zipfile.ZipFile(path, "w") as members:
        for name, data in contents.items():
            if data is not None:
                members.writestr(name, data)


def test_a_loaded_program_no_longer_needs_its_file(path):
    program = archive.load(path, threads=3)
    path.write_bytes(b"")
    assert program.threads == 3
    assert_array_equal(program(*INPUTS), embed(*INPUTS))
    with pytest.raises(IndexError, match=r"aten\.embedding"):
        program(INPUTS[0] + 10, INPUTS[1])


def test_the_file_holds_its_own_reference(path):
    with archive.opened(path) as file:
        assert comparison.check(archive.load(path), file.reference(), file.read) == comparison.Comparison(0.0)


def test_the_file_is_a_plain_zip_that_depends_on_nothing_but_the_program(path, tmp_path):
    assert export(tmp_path / "again").read_bytes() == path.read_bytes()
    with zipfile.ZipFile(path) as members:
        manifest, *blobs = members.infolist()
        assert json.loads(members.read(manifest)).keys() == {"format", "version", "program", "reference"}
        for blob in blobs:
            assert blob.filename == f"blobs/{hashlib.sha256(members.read(blob)).hexdigest()}"
            assert (blob.compress_type, blob.date_time[0]) == (zipfile.ZIP_STORED, 1980)


def test_a_failed_export_leaves_the_old_file_and_nothing_else(path):
    before = path.read_bytes()
    with pytest.raises(KeyError):
        export(path, read={}.__getitem__)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_export_to_a_missing_folder_names_the_path_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere/model\.dawn"):
        export(tmp_path / "nowhere/model.dawn")


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    export("~/model.dawn")
    assert [path.name for path in tmp_path.iterdir()] == ["model.dawn"]
    archive.load("~/model.dawn").close()


def test_an_export_does_not_take_the_place_of_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="a device or a pipe"):
        export(pipe)
    assert (pipe.is_fifo(), list(tmp_path.iterdir())) == (True, [pipe])


WEIGHT = f"blobs/{hashlib.sha256(TABLE.tobytes()).hexdigest()}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({WEIGHT: (-TABLE).tobytes()}, "damaged .*does not match its digest"),
        ({WEIGHT: None}, "damaged .*is missing"),
        ({"manifest.json": None}, "a zip file without manifest.json"),
        ({"manifest.json": '{"name": "an extension"}'}, "not that of a Dawn program"),
        ({"manifest.json": '{"format": "dawn-program", "version": 1}'}, "not a valid Manifest"),
        ({"manifest.json": '{"format": "dawn-program", "version": 99}'}, "in format 99.*upgrade"),
    ],
)
def test_a_wrong_member_is_reported(path, changes, message):
    rewrite(path, changes)
    with pytest.raises(LoadError, match=f"model.dawn: .*{message}"):
        archive.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\x7fELF" + data, "not a Dawn program.*ELF"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
    ],
)
def test_a_truncated_or_foreign_file_is_reported(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(LoadError, match=message):
        archive.load(path)


def test_a_flipped_bit_is_reported_or_harmless(path):
    data, choice, reported = path.read_bytes(), random.Random(0), 0
    directory = data.index(b"PK\x01\x02")
    for place in choice.sample(range(directory), 100) + choice.sample(range(directory, len(data)), 200):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << choice.randrange(8)]) + data[place + 1 :])
        try:
            program = archive.load(path, threads=1)
        except LoadError:
            reported += 1
        else:
            assert_array_equal(program(*INPUTS), embed(*INPUTS))
    assert reported > 100


@pytest.mark.parametrize("has_room", [True, False])
def test_a_tied_embedding_is_read_ahead_and_paged(tmp_path, monkeypatch, has_room):
    torch.manual_seed(0)
    table, ids = torch.randn(700, 32), torch.tensor([[0, 699, 5]])
    tied = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(table), torch.nn.Linear(32, 700))
    tied[1].weight = tied[0].weight
    parts, blobs = compiling.imported(tied, [ids])
    linked = compiling.finish(parts, blobs).linked
    reference = codec.decode(blobs[parts["import.reference"]], Reference)
    archive.write(path := tmp_path / "tied.dawn", linked, reference, blobs.get)
    monkeypatch.setattr(loading, "LARGE", table.nbytes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "missing"))
    assert len(loading.tables(linked.plan)) == 1
    program, data = archive.load(path), bytearray(path.read_bytes())
    data[data.index(table.numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    assert_allclose(program(ids.numpy()), tied(ids).detach(), atol=1e-4)
    with pytest.raises(LoadError, match="does not match its digest"):
        archive.load(path)


def test_a_file_for_another_cpu_is_refused(tmp_path):
    with pytest.raises(LoadError, match="cannot run here"):
        archive.load(export(tmp_path / "other.dawn", FOREIGN))


def test_it_loads_with_nothing_but_numpy_and_llvmlite(path):
    script = f"""
import sys

class Only:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {{"dawn_dist", "llvmlite", "numpy", *sys.stdlib_module_names}}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only())
import numpy as np
import dawn_dist

program = dawn_dist.load(sys.argv[1], threads=2)
print(program(np.array({INPUTS[0].tolist()}), np.array({INPUTS[1].tolist()}, np.float32)).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == embed(*INPUTS).tolist()
