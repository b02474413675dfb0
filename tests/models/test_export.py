"""`convert --subtree` of a step that holds a transformers model."""

import copy

import pytest
import safetensors.torch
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
    "GPTNeoXForCausalLM": SIZES,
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


def assert_as_save_pretrained(folder, model):
    model.save_pretrained(folder / "theirs")
    ours, theirs = (
        safetensors.torch.load_file(folder / each / "model.safetensors")
        for each in ("export", "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_the_export_has_the_weights_that_save_pretrained_writes(tmp_path, name):
    found = exported(tmp_path, model := tiny(name), model)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_as_save_pretrained(tmp_path, model)
    exported(tmp_path, found, found)  # a loaded model remembers the names that it came with
    assert_as_save_pretrained(tmp_path, found)


def test_parts_that_are_compiled_leave_no_trace(tmp_path):
    model = tiny("ViTForImageClassification")
    compiled = copy.deepcopy(model)
    compiled.vit = torch.compile(compiled.vit, backend="eager")
    compiled.classifier = torch.compile(compiled.classifier, backend="eager")
    exported(tmp_path, model, compiled)
    assert_as_save_pretrained(tmp_path, model)


def converted_by(operation, *sources):
    """A model that was loaded from weights that this has turned into its head."""
    loading = transformers.core_model_loading
    model = tiny("GPT2LMHeadModel", tie_word_embeddings=False)
    model._weight_conversions = [
        loading.WeightConverter(list(sources), "lm_head.weight", [operation(loading)])
    ]
    return model


@pytest.mark.parametrize("slab", [64, 1 << 20])
@pytest.mark.parametrize(
    "how",
    [
        (lambda ops: ops.Transpose(), "a.weight"),
        (lambda ops: ops.Concatenate(0), "a.weight", "b.weight"),
        (lambda ops: ops.Concatenate(1), "a.weight", "b.weight"),
    ],
)
def test_views_of_a_weight_are_exported_and_verified(tmp_path, monkeypatch, how, slab):
    monkeypatch.setattr("asyncio_tensors._cli.contents.SLAB_BYTES", slab)
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": (model := converted_by(*how))})
    command = ["convert", f"{tmp_path}/step-00000001", f"{tmp_path}/export", "--subtree=model"]
    assert main(command) == 0
    assert_as_save_pretrained(tmp_path, model)
    [file] = tmp_path.glob("step-*/*.safetensors")
    head = model.lm_head.weight.detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(head, head[::-1]))
    assert main(command) != 0


def test_a_conversion_that_is_no_view_is_refused(tmp_path, capsys):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": converted_by(lambda ops: ops.Interleave(), "a.weight")})
    command = ["convert", f"{tmp_path}/step-00000001", f"{tmp_path}/export", "--subtree=model"]
    assert (main(command), (tmp_path / "export").exists()) == (2, False)
    assert "save_pretrained" in capsys.readouterr().err
    assert main([*command, "--allow-loss"]) == 0


def test_a_configuration_keeps_options_that_are_no_fields(tmp_path):
    with at.sync.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, config := transformers.BertConfig(my_option=7, num_labels=3))
        assert checkpoints.load(out=transformers.BertConfig()).to_dict() == config.to_dict()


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
