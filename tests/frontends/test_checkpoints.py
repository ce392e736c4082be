import json
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dawn_dist.errors import StageError
from dawn_dist.frontends.deps.reads import changed
from dawn_dist.frontends.hub import download
from dawn_dist.frontends.pytorch.loading import load
from dawn_dist.frontends.sources import Input, Kind, Source
from dawn_dist.plan.model import Dimension, DType
from tests.frontends.imports import import_source, write

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def save(folder, architecture, dtype=torch.float32, **sizes):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**sizes)).to(dtype).eval()
    model.save_pretrained(folder)
    return model.float()


def load_folder(folder, **settings):
    with torch.random.fork_rng():
        return load(Source(Kind.CHECKPOINT, str(folder), **settings))


def test_a_masked_language_model_is_taken_as_its_encoder_without_a_random_pooler(tmp_path):
    model = save(tmp_path, "BertForMaskedLM", vocab_size=50, **SMALL)
    stored = import_source(f"hf:{tmp_path}")
    assert [spec.name for spec in stored.signature.inputs] == ["input_ids", "attention_mask"]
    (((ids, mask), (hidden,)),) = stored.examples
    assert mask.tolist() == [[1] * 112 + [0] * 16]
    assert len(np.unique(ids)) > 30
    assert (ids[0, 112:] == model.config.pad_token_id).all()
    expected = model.bert(torch.tensor(ids), attention_mask=torch.tensor(mask)).last_hidden_state
    np.testing.assert_allclose(hidden, expected.detach(), atol=1e-5)


def test_another_checkpoint_is_a_change_with_the_same_ir(tmp_path):
    save(tmp_path, "BertModel", vocab_size=50, **SMALL)
    first = import_source(f"hf:{tmp_path}")
    assert changed(first.reads) is None
    save(tmp_path, "BertModel", vocab_size=50, **SMALL)
    assert changed(first.reads) == f"{tmp_path / 'model.safetensors'} changed"
    second = import_source(f"hf:{tmp_path}")
    assert [name for name in first.parts if first.parts[name] == second.parts[name]] == ["ir", "signature", "ops"]


def test_a_decoder_in_half_precision_gives_float32_logits_at_any_size_and_no_cache(tmp_path):
    save(tmp_path / "lm", "LlamaForCausalLM", torch.bfloat16, vocab_size=50, num_key_value_heads=1, **SMALL)
    dynamic = 'dynamic = { input_ids = ["batch", "seq"], attention_mask = ["batch", "seq"] }'
    stored = import_source(write(tmp_path / "zoo.toml", f'[models.lm]\nsource = "hf:./lm"\n{dynamic}'))
    assert {spec.dtype for spec in stored.signature.weights} == {DType.F32}
    assert stored.signature.dimensions == (Dimension("batch", 1), Dimension("seq", 128))
    shapes = [logits.shape for _, (logits,) in stored.examples]
    assert shapes == [(1, 128, 50), (1, 1, 50), (5, 7, 50), (2, 129, 50)]
    assert b"scaled_dot_product_attention" in stored.get(stored.parts["ir"])


def test_an_image_classifier_keeps_its_head_and_its_image_size(tmp_path):
    save(tmp_path, "ViTForImageClassification", image_size=32, num_channels=1, num_labels=7, **SMALL)
    loaded = load_folder(tmp_path)
    assert loaded.kwargs["pixel_values"].shape == (1, 1, 32, 32)
    assert loaded.module(**loaded.kwargs).logits.shape == (1, 7)


def test_the_head_and_the_inputs_can_be_chosen(tmp_path):
    save(tmp_path, "BertForMaskedLM", vocab_size=50, **SMALL)
    inputs = tuple(Input(name, DType.I64, (2, 9)) for name in ("position_ids", "token_type_ids", "input_ids"))
    loaded = load_folder(tmp_path, architecture="AutoModelForMaskedLM", inputs=inputs)
    assert loaded.module(**loaded.kwargs).logits.shape == (2, 9, 50)
    assert loaded.kwargs["position_ids"].tolist() == [list(range(9))] * 2
    assert loaded.kwargs["token_type_ids"].unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {"architecture": "BertForSequenceClassification"}, "random weights.*classifier.bias"),
        ({"intermediate_size": 25}, {}, "random weights.*intermediate.dense.bias"),
        ({}, {"architecture": "BertForMaskLM"}, "did you mean 'BertForMaskedLM'"),
        ({}, {"inputs": (Input("input_idz", DType.I64, (1, 4)),)}, "did you mean 'input_ids'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "own code is never run"),
        ({"auto_map": {"AutoModel": "own.Model"}}, {}, r"own code \(own.Model\), which is never run"),
        ({"text_config": {"quantization_config": {"bits": 4}}}, {}, "quantised .config.json has a quantization_config"),
    ],
)
def test_a_checkpoint_that_cannot_be_taken_as_asked_is_refused(tmp_path, config, settings, expected):
    save(tmp_path, "BertModel", vocab_size=50, **SMALL)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(StageError, match=expected):
        load_folder(tmp_path, **settings)


def test_a_checkpoints_code_is_passed_over_for_a_class_that_the_user_names(tmp_path):
    save(tmp_path, "BertModel", vocab_size=50, auto_map={"AutoModel": "own.Model"}, **SMALL)
    assert type(load_folder(tmp_path, architecture="BertModel").module) is transformers.BertModel


@pytest.mark.parametrize(
    ("dtype", "beside", "expected"),
    [
        (torch.float8_e4m3fn, "bert.{layer}.weight_scale", "would ignore .*query.weight_scale"),
        (torch.float8_e4m3fn, "bert.{layer}.weight_scale_inv", "would ignore .*query.weight_scale_inv"),
        (torch.float16, "bert.{layer}.weight_quantizer._amax", "would ignore .*_amax"),
        (torch.int8, "all_factors", "integers for .*query.weight"),
        (torch.float16, "cls.logit_scale", None),
    ],
)
def test_a_checkpoint_with_scales_that_would_be_ignored_is_refused(tmp_path, dtype, beside, expected):
    save(tmp_path, "BertForMaskedLM", vocab_size=50, **SMALL)
    weights, layer = load_file(tmp_path / "model.safetensors"), "encoder.layer.0.attention.self.query"
    weights[f"bert.{layer}.weight"] = weights[f"bert.{layer}.weight"].to(dtype)
    save_file(weights | {beside.format(layer=layer): torch.tensor(0.5)}, tmp_path / "model.safetensors")
    with pytest.raises(StageError, match=f"quantised .*{expected}") if expected else nullcontext():
        load_folder(tmp_path)


def test_a_checkpoint_may_lack_what_only_training_reads(tmp_path):
    sound = {"conv_dim": (8,), "conv_stride": (80,), "conv_kernel": (80,), "num_conv_pos_embedding_groups": 2}
    save(tmp_path, "Wav2Vec2ForCTC", mask_time_prob=0.0, **sound, **SMALL)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mask_time_prob": 0.1}))
    loaded = load_folder(tmp_path)
    assert "wav2vec2.masked_spec_embed" in loaded.module.state_dict()
    assert loaded.kwargs["input_values"].shape == (1, 16_000)


def test_damaged_weights_are_an_error_of_the_stage(tmp_path):
    save(tmp_path, "BertModel", vocab_size=50, **SMALL)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StageError, match=r"loading hf:.* failed: SafetensorError"):
        load_folder(tmp_path)


@pytest.fixture
def cached_repository(tmp_path, monkeypatch):
    """Two commits in the hub's cache, with the network off. The branch is at the second."""
    monkeypatch.setattr(download.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(download.constants, "HF_HUB_OFFLINE", True)
    write(tmp_path / "models--org--tiny" / "refs" / "main", "b" * 40)
    for commit, words in (("a" * 40, 50), ("b" * 40, 60)):
        save(tmp_path / "models--org--tiny" / "snapshots" / commit, "BertModel", vocab_size=words, **SMALL)


@pytest.mark.usefixtures("cached_repository")
def test_a_pinned_commit_goes_before_the_branch():
    latest, pinned = import_source("hf:org/tiny"), import_source("hf:org/tiny", pinned_commit="a" * 40)
    assert (latest.reads.hub_commit, len(latest.weights["embeddings.word_embeddings.weight"])) == ("b" * 40, 60)
    assert (pinned.reads.hub_commit, len(pinned.weights["embeddings.word_embeddings.weight"])) == ("a" * 40, 50)


@pytest.mark.usefixtures("cached_repository")
def test_a_misspelt_repository_suggests_one_that_was_downloaded():
    with pytest.raises(StageError, match=r"cannot download hf:org/tiyn: .*did you mean 'hf:org/tiny'"):
        download.download("org/tiyn", None)


def test_an_onnx_file_comes_with_its_external_data(tmp_path, monkeypatch):
    folder, fetched = tmp_path / ("a" * 40), []
    (folder / "onnx").mkdir(parents=True)
    graph = onnx.helper.make_graph([], "", [], [], [onnx.numpy_helper.from_array(np.ones(999), "weight")])
    onnx.save(onnx.helper.make_model(graph), folder / "onnx/net.onnx", save_as_external_data=True, location="data")

    def fetch(_repository, name, revision):
        fetched.append((name, revision))
        return folder / name

    monkeypatch.setattr(download, "hf_hub_download", fetch)
    download.download("org/tiny", None, "onnx/net.onnx")
    assert fetched == [("onnx/net.onnx", None), ("onnx/data", folder.name)]


def test_minilm_comes_from_the_hub():
    stored = import_source(f"hf:{MINILM}")
    (((ids, mask), outputs),) = stored.examples
    model = transformers.AutoModel.from_pretrained(MINILM, revision=stored.reads.hub_commit)
    expected = model(torch.tensor(ids), attention_mask=torch.tensor(mask))
    for output, tensor in zip(outputs, (expected.last_hidden_state, expected.pooler_output), strict=True):
        np.testing.assert_allclose(output, tensor.detach(), atol=1e-4)
    assert "transformers" in {package.name for package in stored.reads.packages}
    assert changed(stored.reads) is None
