"""`convert --subtree` of a step that holds a transformers model."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import asyncio_tensors as at
from asyncio_tensors._cli import main

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES = {**TEXT, "intermediate_size": 8}
MODELS = {
    "GPT2LMHeadModel": {**TEXT, "bos_token_id": 0, "eos_token_id": 0},
    "BertForMaskedLM": SIZES,
    "T5ForConditionalGeneration": {**TEXT, "d_ff": 8, "d_kv": 4},
    "MixtralForCausalLM": {**SIZES, "num_key_value_heads": 2, "num_local_experts": 2},
    "ViTForImageClassification": {**SIZES, "image_size": 16},
}


def tiny(name, **more):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name], **more))


def exported(folder, model, state, *flags):
    with at.sync.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, {"model": state, "step": 1})
    step, target = str(folder / "step-00000001"), str(folder / "export")
    assert main(["convert", step, target, "--subtree", "model", *flags]) == 0
    found, report = type(model).from_pretrained(target, output_loading_info=True)
    assert not any(report.values()), report
    return found


@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_loads_the_export_and_tied_weights_are_stored_once(tmp_path, name):
    found = exported(tmp_path, model := tiny(name), model)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    distinct = {each.data_ptr() for each in model.state_dict().values()}
    assert len(at.sync.load_dict(tmp_path / "export")) == len(distinct)


def test_a_compiled_model_is_exported_cast_and_sharded_with_its_settings(tmp_path):
    (model := tiny("GPT2LMHeadModel")).generation_config.max_new_tokens = 7
    flags = "--dtype", "bfloat16", "--shard-size", "2kB"
    found = exported(tmp_path, model, torch.compile(model, backend="eager"), *flags)
    assert found.generation_config.max_new_tokens == 7
    torch.testing.assert_close(found.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)


def test_a_tie_that_from_pretrained_would_not_make_is_stored_twice(tmp_path):
    model = tiny("GPT2LMHeadModel", tie_word_embeddings=False)
    model.lm_head.weight = model.transformer.wte.weight
    assert torch.equal(exported(tmp_path, model, model).lm_head.weight, model.lm_head.weight)


def test_a_bare_state_dict_is_exported_beside_a_configuration(tmp_path):
    (model := tiny("GPT2LMHeadModel")).config.save_pretrained(tmp_path / "export")
    found = exported(tmp_path, model, model.state_dict())
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert "lm_head.weight" not in at.sync.load_dict(tmp_path / "export")


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("writer", [at.dcp.StorageWriter, dcp.FileSystemWriter])
def test_a_distributed_checkpoint_is_exported(tmp_path, writer):
    (model := tiny("GPT2LMHeadModel")).config.save_pretrained(target := tmp_path / "export")
    dcp.save({"model": model.state_dict(), "step": 1}, storage_writer=writer(tmp_path / "step"))
    assert main(["convert", str(tmp_path / "step"), str(target), "--subtree", "model"]) == 0
    found = type(model).from_pretrained(target)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
