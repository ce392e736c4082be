"""A zoo file as people write it means what the clean one does."""

import unicodedata
from dataclasses import replace

import pytest

from dawn_dist.frontends.config.zoo import read_models

CLEAN = """\
targets = ["cuda:sm_90"]

[models.net]
source = "net.py:build"
inputs = { x = "2x16xf32" }
dtype = "f16"
tile = "64x64x32"
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "net.py").write_text("def build(): ...\n")

    def models(text, encoding="utf-8"):
        (tmp_path / "zoo.toml").write_bytes(text.encode(encoding))
        return read_models(["zoo.toml"], base=tmp_path)

    return models


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends(read, encoding, end):
    assert read("\ufeff" + CLEAN.replace("\n", end), encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("clean", "written"),
    [
        *(('"cuda:sm_90"', f'"{name}"') for name in ("CUDA:SM_90", "sm90", "sm_90", "cuda:sm90", " cuda: sm-90 ")),
        ('["cuda:sm_90"]', '"cuda:sm_90"'),
        ('["cuda:sm_90"]', '["SM90", "cuda:sm_90"]'),
        *(
            ('"2x16xf32"', f'"{shape}"')
            for shape in ("2x16xfloat32", "2 × 16 × F32", "2, 16, fp32", "2X16Xtorch.float32")
        ),
        ('"2x16xf32"', '[2, 16, "float32"]'),
        ('"2x16xf32"', '{ shape = [2, 16], dtype = "f32" }'),
        *(('"f16"', f'"{name}"') for name in ("float16", "FP16", "half", "torch.float16")),
        ('"f16"', '{ CPU = "f16", CUDA = "f16", ROCm = "f16" }'),
        ('"64x64x32"', "[64, 64, 32]"),
        ('"net.py:build"', '" ./net.py "'),
    ],
)
def test_another_spelling_of_a_value(read, clean, written):
    assert clean in CLEAN
    assert read(CLEAN.replace(clean, written)) == read(CLEAN)


@pytest.mark.parametrize("name", ["my net", "modèle", "模型\u3000一", "نیم\u200cفاصله", "a/b", "../up"])
def test_a_name_in_any_script(read, name):
    assert read(CLEAN.replace("models.net", f'models."{name}"')) == (replace(read(CLEAN)[0], name=name),)


@pytest.mark.parametrize(("on_disk", "in_the_zoo"), [("NFC", "NFC"), ("NFC", "NFD"), ("NFD", "NFC")])
@pytest.mark.parametrize("start", ["", "~/"])
def test_a_path_with_spaces_and_accents_in_either_form(read, tmp_path, monkeypatch, on_disk, in_the_zoo, start):
    monkeypatch.setenv("HOME", str(tmp_path))
    stored, written = (unicodedata.normalize(form, "mes modèles/réseau 模型.py") for form in (on_disk, in_the_zoo))
    (tmp_path / stored).parent.mkdir()
    (tmp_path / stored).write_text("def build(): ...\n")
    (model,) = read(CLEAN.replace("net.py", start + written))
    assert model.source.location == str(tmp_path / stored)
