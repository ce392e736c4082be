"""Real models that are compiled once, at many sizes, beside PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import dawn_dist
from dawn_dist.frontends.hub import checkpoint
from dawn_dist.plan.model import DType
from dawn_dist.runtime import comparison
from examples import generate
from tests.zoo.extent import VENDORS, WHOLE, share

pytestmark = pytest.mark.slow

ZOO = Path(__file__).parents[2] / "examples/zoo-dynamic.toml"
TEXT = {
    "minilm-dynamic": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-dynamic": "google-bert/bert-base-uncased",
    "distilgpt2-dynamic": "distilbert/distilgpt2",
    "smollm2-dynamic": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
LENGTHS = [1, 2, 7, 127, 128, 129, 500]
PAIRS = [*((1, length) for length in LENGTHS), *zip(range(8, 1, -1), LENGTHS, strict=True), (8, 129)]
"""Every length alone and in a batch, and every batch from 1 to 8."""
IMAGES = [(1, 224, 224), (3, 225, 223), (1, 1, 1), (2, 1, 40), (5, 7, 3), (8, 32, 33), (2, 97, 160), (1, 500, 333)]


@pytest.fixture
def compiled(dawn, tmp_path):
    def load(model):
        dawn("compile", ZOO, f"--only={model}", "--require=verified")
        dawn("export", model, "--target=cpu", "-o", path := tmp_path / "model.dawn")
        program = dawn_dist.load(path)
        path.unlink()
        return program

    return load


def in_pytorch(repository):
    folder = Path(huggingface_hub.hf_hub_download(repository, "config.json")).parent
    return checkpoint.load_checkpoint(folder, None, DType.F32)[0]


def assert_matches(program, module, **inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(**inputs))
    got = program(**inputs)
    for output, wanted in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
        mismatch = comparison.compare(output, wanted.numpy()).mismatch
        assert mismatch is None, f"at {[tuple(each.shape) for each in inputs.values()]}, {mismatch}"


@pytest.mark.parametrize("model", TEXT)
def test_a_text_model_at_any_batch_and_length(compiled, model):
    program, module = compiled(model), in_pytorch(TEXT[model])
    torch.manual_seed(0)
    for batch, length in (pair for pair in PAIRS if WHOLE or model == "minilm-dynamic" or pair[0] * pair[1] <= 640):
        kept = torch.tensor([length, *torch.randint(1, length + 1, (batch - 1,))])
        mask = (torch.arange(length) < kept[:, None]).long()
        assert_matches(program, module, input_ids=torch.randint(1000, 20000, (batch, length)), attention_mask=mask)


def test_resnet_at_any_batch_and_image_size(compiled):
    program, module = compiled("resnet50-dynamic"), in_pytorch("microsoft/resnet-50")
    torch.manual_seed(0)
    for batch, height, width in IMAGES:
        assert_matches(program, module, pixel_values=torch.randn(batch, 3, height, width))


@pytest.mark.parametrize("target", VENDORS)
def test_they_are_simulated(dawn, target):
    models = set(share([*(TEXT if WHOLE else ["minilm-dynamic", "distilgpt2-dynamic"]), "resnet50-dynamic"], target))
    options = [f"--target={target}", "--require=simulated", *(f"--only={model}" for model in sorted(models))]
    assert {result["model"] for result in json.loads(dawn("compile", ZOO, *options, "--json"))["results"]} == models


def test_the_example_generates_what_transformers_does():
    question = "Explain in a few sentences why the sky is blue."
    done = subprocess.run([sys.executable, generate.__file__, question], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(generate.MODEL)
    prompt = torch.tensor(generate.encode(tokenizer, question))
    settings = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 32, "do_sample": False}
    expected = generate.load_model().generate(prompt, **settings)[0, prompt.shape[1] :]
    assert len(expected) == 32
    assert done.stdout == tokenizer.decode(expected) + "\n"
