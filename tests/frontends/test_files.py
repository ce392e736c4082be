"""Model files: finding them, their example inputs, and files that are not what their names say."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from dawn_dist.errors import StageError, UsageError
from dawn_dist.frontends.config import zoo
from tests.frontends.imports import import_source, write

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def test_a_folder_or_a_glob_names_its_models_by_their_paths(tmp_path):
    names = ("a.onnx", "a.mlir", "deep/b.mlirbc", "deep/b.npz", ".hidden/c.onnx", "notes.txt", "model.py")
    for name in (*names, "bert/config.json", "bert/model.safetensors", "bert/onnx/model.onnx"):
        write(tmp_path / "zoo" / name, "")
    (tmp_path / "zoo" / "deep" / "loop").symlink_to(tmp_path / "zoo")
    found = {model.name: model.source for model in zoo.read_models(["zoo"], base=tmp_path)}
    assert {name: source.kind for name, source in found.items()} == {
        "a.mlir": "mlir", "a.onnx": "onnx", "bert": "checkpoint", "deep/b": "mlir"
    }  # fmt: skip
    assert found["deep/b"].examples == str(tmp_path / "zoo/deep/b.npz")
    assert [model.name for model in zoo.read_models(["zoo/*.onnx"], base=tmp_path)] == ["a"]
    with pytest.raises(UsageError, match="has no model"):
        zoo.read_models(["zoo/*.txt"], base=tmp_path)


def test_a_named_file_is_the_same_model_as_in_its_folder_even_if_it_is_a_link(tmp_path):
    write(tmp_path / "zoo/net.npz", "")
    (tmp_path / "zoo/net.onnx").symlink_to(write(tmp_path / "blobs/0123abcd", ""))
    (named,) = zoo.read_models(["zoo/net.onnx"], base=tmp_path)
    assert (named.name, named.source.examples) == ("net", str(tmp_path / "zoo/net.npz"))
    assert (named,) == zoo.read_models(["zoo"], base=tmp_path)


@pytest.mark.parametrize("argument", [".", "*.pt2"])
def test_an_archive_that_was_not_named_needs_trust(tmp_path, argument):
    write(tmp_path / "net.pt2", "")
    with pytest.raises(UsageError, match="add --trust"):
        zoo.read_models([argument], base=tmp_path)
    assert zoo.read_models([argument], base=tmp_path, trust=True) == zoo.read_models(["net.pt2"], base=tmp_path)


@pytest.fixture
def archive(tmp_path):
    model, batch = torch.nn.Linear(4, 2), torch.export.Dim("batch")
    torch.export.save(
        torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=({0: batch},)), tmp_path / "net.pt2"
    )
    return model, tmp_path / "net.pt2"


@pytest.mark.parametrize("file", ["x.npz", "x.safetensors"])
def test_an_archive_takes_its_example_from_a_file(archive, tmp_path, file):
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    np.savez(tmp_path / "x.npz", input=x)
    save_file({"input": x}, tmp_path / "x.safetensors")
    stored = import_source(write(tmp_path / "zoo.toml", f'[models.net]\nsource = "net.pt2"\nexamples = "{file}"'))
    (given,), (answer,) = stored.examples[0]
    np.testing.assert_array_equal(given, x)
    np.testing.assert_allclose(answer, archive[0](torch.from_numpy(x)).detach(), rtol=1e-6)
    assert len(stored.signature.dimensions) == 1
    assert {"net.pt2", file} <= {entry.path.rpartition("/")[2] for entry in stored.reads.entries if entry.digest}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("net.onnx", POINTER, "a Git LFS pointer"),
        ("net.pt2", POINTER, "a Git LFS pointer"),
        ("net.mlir", POINTER, "a Git LFS pointer"),
        ("net.onnx", b"", "it is empty"),
        ("net.onnx", b"PK\x03\x04rest", "should be an ONNX model, but it is a zip archive"),
        ("net.onnx", b"<!DOCTYPE html>", "an HTML page"),
        ("net.mlirbc", b"\x08\x09\x12\x07pytorch", "such as an ONNX model"),
        ("net.pt2", b"\x80\x04\x95", "a Python pickle"),
        ("net.pt2", b"PK\x03\x04rest", "cut short"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StageError, match=message):
        import_source(tmp_path / name)


def test_weights_are_not_taken_for_an_archive(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "net.pt2")
    with pytest.raises(StageError, match=r"what torch\.save writes"):
        import_source(tmp_path / "net.pt2")
