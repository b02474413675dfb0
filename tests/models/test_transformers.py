"""Real models give the same outputs through `load_model` as through `from_pretrained`."""

import os
from pathlib import Path

import pytest
import torch

import asyncio_tensors as at

from ..io.remote.conftest import isolated  # noqa: F401
from ..io.remote.test_buckets import s3  # noqa: F401

if not os.environ.get("TENSORS_NEED_MODELS"):
    pytest.skip("set TENSORS_NEED_MODELS=1 to download two models", allow_module_level=True)

import accelerate
import huggingface_hub
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

pytestmark = pytest.mark.timeout(600)

IDS = torch.arange(2, 26).reshape(2, 12)
MODELS = {
    "distilbert/distilgpt2": AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": AutoModel,
    "tiny Llama": AutoModelForCausalLM,
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """Its class, and its folder."""
    if "/" in request.param:
        for name in "config.json", "model.safetensors":
            folder = Path(huggingface_hub.hf_hub_download(request.param, name)).parent
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
        config = transformers.LlamaConfig(
            vocab_size=99, num_hidden_layers=2, tie_word_embeddings=True, **sizes
        )
        folder = tmp_path_factory.mktemp("llama")
        transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="60KB")
    return MODELS[request.param], folder


def loaded(kind, folder, source, **options):
    with accelerate.init_empty_weights():
        module = kind.from_config(AutoConfig.from_pretrained(folder))
    module.tie_weights()
    stale = (".attn.bias", ".position_ids")  # buffers that older versions of transformers stored
    at.sync.load_model(
        module, source, rename=lambda name: None if name.endswith(stale) else name, **options
    )
    return module.eval()


@torch.no_grad()
def assert_same_outputs(ours, theirs):
    assert torch.equal(ours(IDS)[0], theirs(IDS)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_from_a_folder(model, dtype):
    kind, folder = model
    theirs = kind.from_pretrained(folder, dtype=dtype)
    assert_same_outputs(loaded(kind, folder, folder, dtype=dtype), theirs)


def test_from_a_bucket(model, s3, tmp_path):  # noqa: F811
    kind, folder = model
    for path in folder.glob("model*.safetensors*"):
        s3.put(f"net/{path.name}", path.read_bytes())
    theirs = kind.from_pretrained(folder, dtype=torch.float32)
    for _ in "cold", "cached":
        options = {**s3.options, "cache_dir": tmp_path}
        assert_same_outputs(loaded(kind, folder, s3.url("net/"), storage_options=options), theirs)


def test_from_a_torch_file(model, tmp_path):
    kind, folder = model
    theirs = kind.from_pretrained(folder, dtype=torch.float32)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_outputs(loaded(kind, folder, tmp_path), theirs)


def test_a_llama_whose_rotary_buffers_are_on_meta_is_refused(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=9,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(config)
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq"):
        at.sync.load_model(module, tmp_path)
