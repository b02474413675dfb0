"""Tiny transformers models, and what it means for two loaded ones to be the same."""

import torch
import transformers

IDS = torch.arange(2, 26).reshape(2, 12)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
WORDS = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}


def saved(folder, kind, config, **options):
    """No two weights are alike, as biases and norms are when new."""
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) / 50
    model.save_pretrained(folder, **options)
    return folder


def llama(folder, **options):
    config = transformers.LlamaConfig(**SIZES, **WORDS, tie_word_embeddings=True)
    return saved(folder, transformers.AutoModelForCausalLM, config, **options)


def t5_config(**options):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    return transformers.T5Config(**sizes, **WORDS, decoder_start_token_id=0, **options)


def inputs_for(model):
    name, generator = model.main_input_name, torch.Generator().manual_seed(0)
    shapes = {
        "pixel_values": (1, 3, 224, 224),
        "input_values": (1, 4000),
        "input_features": (1, 80, 3000),
    }
    noise = name in shapes and torch.randn(shapes[name], generator=generator).to(model.dtype)
    inputs = {name: IDS if noise is False else noise}
    if model.config.is_encoder_decoder and name != "pixel_values":
        inputs["decoder_input_ids"] = IDS[: len(inputs[name])]
    return {key: value.to(model.device) for key, value in inputs.items()}


def _tensors(model):
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    return {name: tensor for name, tensor in named if "masked_spec_embed" not in name}  # random


def _ties(tensors):
    first = {}
    return [first.setdefault(tensor.data_ptr(), name) for name, tensor in tensors.items()]


def _settings(config):
    return config.to_dict() | {"_name_or_path": None}


@torch.no_grad()
def assert_same_model(ours, theirs):
    assert (type(ours), ours.training) == (type(theirs), False)
    assert _settings(ours.config) == _settings(theirs.config)
    if theirs.can_generate():
        assert _settings(ours.generation_config) == _settings(theirs.generation_config)
    mine, expected = _tensors(ours), _tensors(theirs)
    torch.testing.assert_close(mine, expected, rtol=0, atol=0)
    assert _ties(mine) == _ties(expected)
    assert [t.requires_grad for t in mine.values()] == [t.requires_grad for t in expected.values()]
    inputs = inputs_for(theirs)
    # A mapped file's weights are not aligned, for which torch may sum in another order.
    for weight in theirs.parameters():
        weight.data = weight.data.clone()
    assert torch.equal(ours(**inputs)[0], theirs(**inputs)[0])
