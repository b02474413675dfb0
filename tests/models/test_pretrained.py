"""`load_pretrained` beside `from_pretrained`, on tiny models that are made here."""

import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import asyncio_tensors as at
from asyncio_tensors._models.pretrained import adopt, state
from asyncio_tensors.testing._http import Behaviour

from ..io.remote.conftest import isolated, server  # noqa: F401
from ..io.remote.support import SECRET, everything_in, until
from ..io.remote.test_buckets import s3  # noqa: F401
from ..support.cancelling import every_way

tf = pytest.importorskip("transformers")

from .pretrained import SIZES, WORDS, assert_same_model, llama, saved, t5_config  # noqa: E402

pytestmark = pytest.mark.anyio

LM, COMMIT = tf.AutoModelForCausalLM, "c" * 40
LAYERS = {
    "d_model": 32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}


def resnet(**options):
    return tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **options)


def mixtral():
    return tf.MixtralConfig(**SIZES, **WORDS, num_key_value_heads=2, num_local_experts=4)


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    return tf.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embeddings=16)


FAMILIES = {
    "BERT": ("AutoModelForMaskedLM", lambda: tf.BertConfig(**SIZES, **WORDS)),
    "GPT-2": ("AutoModelForCausalLM", lambda: tf.GPT2Config(n_embd=24, n_layer=2, **WORDS)),
    "T5": ("AutoModelForSeq2SeqLM", t5_config),
    "Flan-T5": (
        "AutoModelForSeq2SeqLM",
        lambda: t5_config(feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    ),
    "ViT": ("AutoModelForImageClassification", lambda: tf.ViTConfig(**SIZES)),
    "wav2vec2": ("AutoModelForCTC", wav2vec2),
    "DETR": (
        "AutoModelForObjectDetection",
        lambda: tf.DetrConfig(backbone_config=resnet(out_indices=[2]), **LAYERS),
    ),
    "SmolLM2": ("AutoModelForCausalLM", lambda: tf.LlamaConfig(**SIZES, **WORDS)),
    "Mixtral, whose experts are joined": ("AutoModelForCausalLM", mixtral),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = llama(tmp_path_factory.mktemp("llama"))
    edit(folder / "generation_config.json", max_new_tokens=7)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def serve(server, folder, prefix="net"):  # noqa: F811
    for path in folder.iterdir():
        server.put(f"{prefix}/{path.name}", path.read_bytes())
    return server.url(prefix)


def check(kind, folder, **options):
    ours = at.sync.load_pretrained(kind, folder, **options)
    assert_same_model(ours, kind.from_pretrained(folder, **options))
    return ours


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_and_without_a_cast(family, tmp_path):
    name, config = FAMILIES[family]
    saved(tmp_path, kind := getattr(tf, name), config())
    check(kind, tmp_path)
    check(kind, tmp_path, dtype=torch.bfloat16)


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_it_is_awaited_with_progress_on_the_callers_thread(folder, device, pool):
    calls = []

    def progress(done, total):
        calls.append((threading.get_ident(), done, total))

    model = await at.load_pretrained(LM, folder, device=device, progress=progress, pool=pool)
    assert_same_model(model, LM.from_pretrained(folder))
    nbytes = sum(each.nbytes for each in model.parameters())
    assert calls[-1] == (threading.get_ident(), nbytes, nbytes)
    assert model.name_or_path == model.config.name_or_path == str(folder)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (None, torch.bfloat16),
        ("auto", torch.bfloat16),
        ("float32", torch.float32),
        (np.float16, torch.float16),
        (np.dtype("f8"), torch.float64),
    ],
)
@pytest.mark.parametrize("stated", [True, False])
def test_dtypes(folder, dtype, expected, stated):
    change_weights(folder, lambda each: each.update({k: v.bfloat16() for k, v in each.items()}))
    edit(folder / "config.json", dtype="bfloat16" if stated else None)
    model = at.sync.load_pretrained(LM, folder, dtype=dtype)
    assert_same_model(model, LM.from_pretrained(folder, dtype=expected))


def test_layers_that_stay_in_float32_are_not_rounded(tmp_path):
    saved(tmp_path, tf.AutoModelForSeq2SeqLM, t5_config())
    model = check(tf.T5ForConditionalGeneration, tmp_path, dtype=torch.float16)
    assert {each.dtype for each in model.parameters()} == {torch.float16, torch.float32}


@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_value_out_of_range(folder, name):
    change_weights(folder, lambda each: each[name].fill_(1e6))
    with pytest.raises(at.CastError, match=name):
        at.sync.load_pretrained(LM, folder, dtype="float16")
    model = at.sync.load_pretrained(LM, folder, dtype="float16", overflow="saturate")
    assert model.get_parameter(name).max() == 65504


def test_a_stale_constant_that_would_overflow_is_dropped(folder):
    change_weights(folder, lambda each: each.update({"attn.masked_bias": torch.tensor(-1e9)}))
    check(LM, folder, dtype=torch.float16)


@pytest.fixture
def allocated(monkeypatch):
    """Weak references to the arrays that tensors are read into."""
    arrays, real = [], state.host_empty

    def host_empty(*arguments):
        arrays.append(weakref.ref(array := real(*arguments)))
        return array

    monkeypatch.setattr(state, "host_empty", host_empty)
    return arrays


def test_weights_are_adopted_with_no_copy_and_the_rest_is_freed(folder, allocated):
    change_weights(folder, lambda each: each.update(unused=torch.ones(4, 4)))
    model = at.sync.load_pretrained(LM, folder, dtype="float32")
    kept = {each().ctypes.data for each in allocated if each() is not None}
    assert kept == {each.data_ptr() for each in model.parameters()}


def test_experts_are_freed_as_they_are_joined(tmp_path, allocated, monkeypatch):
    saved(tmp_path, LM, mixtral())
    alive, real = [], torch.stack

    def stack(*arguments, **options):
        alive.append(sum(each() is not None for each in allocated))
        return real(*arguments, **options)

    monkeypatch.setattr(torch, "stack", stack)
    at.sync.load_pretrained(LM, tmp_path)
    assert alive[-1] <= len(allocated) - 12  # the first layer's, at least


def test_a_model_can_be_trained_and_saved(folder, tmp_path):
    with torch.inference_mode():
        model = at.sync.load_pretrained(LM, folder)
    ids = torch.arange(9)[None]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path / "again")
    assert_same_model(model, LM.from_pretrained(tmp_path / "again"))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("size", ["20KB", "1GB"])
def test_shards_variants_and_subfolders(tmp_path, variant, size):
    llama(tmp_path / "a" / "b", variant=variant, max_shard_size=size)
    check(LM, tmp_path, subfolder="a/b", variant=variant)
    with pytest.raises(FileNotFoundError, match=r"no weights.*model\.other\.safetensors"):
        at.sync.load_pretrained(LM, tmp_path / "a" / "b", variant="other")


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("sharded", [False, True])
def test_torch_files(folder, variant, sharded):
    tensors = {k: v + 1 for k, v in LM.from_pretrained(folder).state_dict().items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    suffix = f".{variant}" if variant else ""
    if sharded:
        files = {name: f"part-{'mlp' in name}.bin" for name in tensors}
        for file in set(files.values()):
            torch.save({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
        index = json.dumps({"metadata": {}, "weight_map": files})
        (folder / f"pytorch_model.bin.index{suffix}.json").write_text(index)
    else:
        torch.save(tensors, folder / f"pytorch_model{suffix}.bin")
    check(LM, folder, variant=variant, use_safetensors=False)
    (folder / "model.safetensors").unlink()
    check(LM, folder, variant=variant)
    with pytest.raises(FileNotFoundError, match="no weights"):
        at.sync.load_pretrained(LM, folder, variant=variant, use_safetensors=True)


def test_a_missing_shard_is_named(tmp_path):
    next(llama(tmp_path, max_shard_size="20KB").glob("model-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="model-00002"):
        at.sync.load_pretrained(LM, tmp_path)


def test_the_configuration_may_name_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    edit(folder / "config.json", transformers_weights="mine.safetensors")
    check(LM, folder)
    edit(folder / "config.json", transformers_weights="../model/mine.safetensors")
    with pytest.raises(at.FormatError, match="not inside"):
        at.sync.load_pretrained(LM, folder)


@pytest.mark.parametrize("kind", [LM, tf.LlamaForCausalLM])
def test_options_reach_the_configurations(folder, kind):
    model = check(kind, folder, attn_implementation="eager", rms_norm_eps=0.5, eos_token_id=5)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.generation_config.max_new_tokens == 7


def test_generation_settings_in_an_old_configuration(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", num_beams=3)
    assert check(LM, folder).generation_config.num_beams == 3


def test_configurations_may_be_given(folder):
    config, settings = tf.AutoConfig.from_pretrained(folder), tf.GenerationConfig(num_beams=2)
    (folder / "config.json").unlink()
    assert check(LM, folder, config=config).generation_config.max_new_tokens == 7
    check(LM, folder, config=config, generation_config=settings)


def test_an_auto_class_takes_the_text_model_of_a_larger_one(tmp_path):
    text = {**SIZES, **WORDS, "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 2}
    text["intermediate_size_mlp"] = 48
    saved(tmp_path, LM, tf.Llama4TextConfig(**text))
    stored = json.loads((tmp_path / "config.json").read_text())
    whole = {"model_type": "llama4", "text_config": stored}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert type(check(LM, tmp_path).config) is tf.Llama4TextConfig


def test_missing_weights_are_an_error_unless_they_are_to_be_new(folder):
    kind = tf.AutoModelForSequenceClassification
    with pytest.raises(KeyError, match=r"lacks 'score\.weight'.*strict=False"):
        at.sync.load_pretrained(kind, folder)
    options = {"num_labels": 5, "output_loading_info": True}
    torch.manual_seed(1)
    model, info = at.sync.load_pretrained(kind, folder, strict=False, **options)
    torch.manual_seed(1)
    theirs, expected = kind.from_pretrained(folder, **options)
    assert_same_model(model, theirs)
    assert info == expected


def test_wav2vec2_may_lack_the_mask_that_only_training_uses(tmp_path):
    saved(tmp_path, tf.AutoModelForCTC, wav2vec2())
    change_weights(tmp_path, lambda each: each.pop("wav2vec2.masked_spec_embed"))
    check(tf.AutoModelForCTC, tmp_path)
    _, info = at.sync.load_pretrained(tf.AutoModelForCTC, tmp_path, output_loading_info=True)
    assert set(info["missing_keys"]) == {"wav2vec2.masked_spec_embed"}


def test_a_shape_that_differs(folder):
    with pytest.raises(ValueError, match=r"embed_tokens\.weight' is \(99, 32\), expected \(50, 32"):
        at.sync.load_pretrained(LM, folder, vocab_size=50, strict=False)
    model = at.sync.load_pretrained(LM, folder, vocab_size=50, ignore_mismatched_sizes=True)
    assert model.lm_head.weight.shape == (50, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "own code"),
        ({"model_type": "mine"}, "model type `mine`"),
        ({"model_type": "vit"}, "'vit' model, for which AutoModelForCausalLM has no class"),
        ({"attn_implementation": "someone/kernel"}, "code in 'someone/kernel'"),
        ({"inner": {"_attn_implementation": {"": "someone/kernel"}}}, "someone/kernel"),
    ],
)
def test_configurations_that_are_refused(folder, changes, message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    edit(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message) as caught:
        at.sync.load_pretrained(LM, folder)
    assert str(folder) in str(caught.value)


def test_a_known_model_ignores_the_sources_code(folder):
    (folder / "code.py").write_text("raise SystemExit")
    edit(
        folder / "config.json", auto_map={"AutoConfig": "code.A", "AutoModelForCausalLM": "code.B"}
    )
    assert type(at.sync.load_pretrained(LM, folder)) is tf.LlamaForCausalLM


def test_an_adapter_that_from_pretrained_would_apply_is_not_left_out(folder, monkeypatch):
    (folder / "adapter_config.json").write_text("{}")
    monkeypatch.setattr(tf.utils, "is_peft_available", lambda: True)
    with pytest.raises(ValueError, match="PEFT adapter"):
        at.sync.load_pretrained(LM, folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("text", [b"{", b"[]", b"\xff", b"[" * 100_000], ids=range(4))
def test_damaged_json(folder, name, text):
    (folder / name).write_bytes(text)
    with pytest.raises(at.FormatError, match=f": {name} "):
        at.sync.load_pretrained(LM, folder)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_class": torch.nn.Linear}, TypeError, "not Linear"),
        ({"model_class": "gpt2"}, TypeError, "not a str"),
        ({"source": b"bytes"}, TypeError, "a folder is a path"),
        ({"source": "owner/repo"}, FileNotFoundError, "give 'hf://owner/repo'"),
        ({"dtype": "int8"}, TypeError, "floating-point"),
        ({"revision": "v1"}, ValueError, "hf://owner/repo"),
        ({"config": "config.json"}, TypeError, "PreTrainedConfig"),
        ({"trust_remote_code": True}, TypeError, "import the model's class"),
        ({"device_map": "auto"}, TypeError, "pass device="),
        ({"device_map": 0}, TypeError, "pass device="),
        ({"token": SECRET}, TypeError, "storage_options"),
    ],
)
def test_wrong_arguments(original, options, error, message):
    with pytest.raises(error, match=message) as caught:
        at.sync.load_pretrained(**{"model_class": LM, "source": original} | options)
    assert SECRET not in everything_in(caught.value)


def test_from_a_bucket(tmp_path, s3):  # noqa: F811
    folder = saved(tmp_path, kind := tf.AutoModelForSeq2SeqLM, t5_config(), max_shard_size="40KB")
    for path in folder.iterdir():
        s3.put(f"net/{path.name}", path.read_bytes())
    model = at.sync.load_pretrained(kind, s3.url("net/"), dtype="f2", storage_options=s3.options)
    assert_same_model(model, kind.from_pretrained(folder, dtype=torch.float16))
    assert model.name_or_path == s3.url("net")


def test_a_server_that_refuses_what_it_lacks(tmp_path, server):  # noqa: F811
    url = serve(server, folder := llama(tmp_path, max_shard_size="20KB"))
    there = {f"net/{path.name}" for path in folder.iterdir()}
    server.script = lambda request: None if request.name in there else Behaviour(403)
    model = at.sync.load_pretrained(LM, f"{url}?token={SECRET}")
    assert_same_model(model, LM.from_pretrained(folder))
    assert model.name_or_path == url
    for name in "model.safetensors.index.json", "config.json":
        there.remove(f"net/{name}")
        with pytest.raises(PermissionError) as caught:
            at.sync.load_pretrained(LM, f"{url}?token={SECRET}")
        assert SECRET not in everything_in(caught.value)


def test_settings_that_cannot_be_fetched_are_not_left_out(folder, server):  # noqa: F811
    server.script = lambda request: Behaviour(503) if "generation" in request.name else None
    with pytest.raises(OSError, match=r"generation_config.*503"):
        at.sync.load_pretrained(LM, serve(server, folder))


@pytest.fixture
def hub(server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return {"endpoint": server.url(), "token": SECRET}


def test_all_files_on_the_hub_come_from_one_commit(folder, server, hub):  # noqa: F811
    server.behaviour = Behaviour(headers={"X-Repo-Commit": COMMIT})
    server.put("me/net/resolve/refs/pr/3/in/config.json", folder / "config.json")
    serve(server, folder, f"me/net/resolve/{COMMIT}/in")
    options = {"revision": "refs/pr/3", "subfolder": "in", "storage_options": hub}
    model = at.sync.load_pretrained(LM, "hf://me/net", **options)
    assert_same_model(model, LM.from_pretrained(folder))
    assert model.name_or_path == "me/net"
    assert {each.headers["authorization"] for each in server.requests} == {f"Bearer {SECRET}"}


def test_offline_hugging_faces_cache_will_do(tmp_path, server, hub, monkeypatch):  # noqa: F811
    repository = tmp_path / "cache" / "models--me--net"
    folder = llama(repository / "snapshots" / COMMIT, max_shard_size="20KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = at.sync.load_pretrained(LM, "hf://me/net", storage_options=hub)
    assert_same_model(model, LM.from_pretrained(folder))
    assert not server.requests


def test_calls_on_many_threads_leave_nothing_swapped(folder):
    def swapped():
        return torch.get_default_dtype(), torch.linspace, tf.PreTrainedModel.tie_weights

    before, dtypes = swapped(), [torch.float16, torch.bfloat16, torch.float64] * 4
    with ThreadPoolExecutor(6) as threads:
        models = list(threads.map(lambda t: at.sync.load_pretrained(LM, folder, dtype=t), dtypes))
    assert swapped() == before
    for model, dtype in zip(models, dtypes, strict=True):
        assert_same_model(model, LM.from_pretrained(folder, dtype=dtype))


@every_way
async def test_cancelled_at_each_step_it_leaves_nothing_running(canceller, tmp_path, pool):
    saved(tmp_path, kind := tf.AutoModelForSeq2SeqLM, t5_config())  # of which some is read twice
    for step in canceller.steps():
        await canceller.cancels(
            step, partial(at.load_pretrained, kind, tmp_path, dtype="float16", pool=pool)
        )
        assert torch.get_default_dtype() == torch.float32
        assert not adopt._turn.locked()
        assert pool.stats().in_flight == 0


@pytest.fixture
def stalling(folder, server, tmp_path):  # noqa: F811
    """The URL of a model whose headers come, and whose last weights do not."""
    slow = shutil.copytree(folder, tmp_path / "slow")
    change_weights(slow, lambda each: each.update(unused=torch.ones(1 << 18)))

    def script(request):
        first = request.headers.get("range", "").startswith("bytes=0-")
        return None if first else Behaviour(stall_after=0)

    server.script = script
    return serve(server, slow)


async def test_a_slow_source_holds_up_no_other_and_is_cancelled(folder, server, stalling, pool):  # noqa: F811
    built, ended = threading.Event(), []

    class Watched(tf.LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            built.set()

        @classmethod
        def from_pretrained(cls, *arguments, **options):
            try:
                return super().from_pretrained(*arguments, **options)
            finally:
                ended.append(True)

    async with anyio.create_task_group() as group:
        group.start_soon(partial(at.load_pretrained, Watched, stalling, dtype="f2", pool=pool))
        await until(server.stalled)
        await until(built)
        assert_same_model(await at.load_pretrained(LM, folder), LM.from_pretrained(folder))
        assert not ended
        group.cancel_scope.cancel()
    assert ended


async def test_a_model_that_cannot_be_built_ends_the_download(stalling, pool):
    with pytest.raises(TypeError, match="no_such_option"):
        await at.load_pretrained(LM, stalling, no_such_option=1, pool=pool)


async def test_a_download_that_fails_ends_the_model(server, stalling, pool):  # noqa: F811
    stalls = server.script
    server.script = lambda request: stalls(request) and Behaviour(503)
    with pytest.raises(OSError, match=r"model\.safetensors.*503"):
        await at.load_pretrained(LM, stalling, pool=pool)


def test_load_model_refuses_a_llama_whose_rotary_buffers_are_on_meta(folder):
    with torch.device("meta"):
        module = LM.from_config(tf.AutoConfig.from_pretrained(folder))
    with pytest.raises(ValueError, match=r"rotary_emb\.inv_freq"):
        at.sync.load_model(module, folder)


def test_other_threads_see_nothing_swapped(folder):
    loaded, seen = LM.from_pretrained(folder).model.norm.weight, []
    other = LM.from_config(tf.AutoConfig.from_pretrained(folder))

    def look():
        other.lm_head.weight = torch.nn.Parameter(torch.ones(99, 32))
        other.tie_weights()
        loaded.data.fill_(1)
        with torch.device("meta"):
            device = torch.linspace(0, 1, 2).device.type
        return (
            {torch.get_default_dtype(), torch.tensor([0.1]).dtype, torch.Tensor(1).dtype},
            other.lm_head.weight is other.model.embed_tokens.weight,
            torch.nn.init.zeros_(loaded).any().item(),
            device,
        )

    def look_from_another_thread():
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(look).result())

    class Watched(tf.LlamaForCausalLM):
        def post_init(self):
            look_from_another_thread()
            super().post_init()

        def _initialize_weights(self, *arguments):
            look_from_another_thread()
            torch.nn.init.zeros_(self.model.norm.weight)  # which is skipped, since it is loaded

    owners = torch, torch.Tensor, torch.nn.init, tf.PreTrainedModel, tf.initialization
    before = [dict(vars(owner)) for owner in owners]
    model = at.sync.load_pretrained(Watched, folder, dtype="bfloat16")
    assert len(seen) > 1
    assert all(each == ({torch.float32}, True, False, "meta") for each in seen)
    assert torch.equal(
        model.model.norm.weight, LM.from_pretrained(folder).model.norm.weight.bfloat16()
    )
    assert "__new__" not in vars(torch.Tensor)
    for owner, found in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is each for name, each in found.items() if callable(each))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_model_is_built_as_under_its_default_dtype(folder, dtype):
    class Making(tf.LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            inner = LM.from_config(tf.LlamaConfig(**SIZES, **WORDS), dtype=torch.float16)
            assert inner.lm_head.weight.dtype == torch.float16
            rates = torch.linspace(0, 0.1, 7)
            with torch.device("cpu"):
                whole = torch.arange(250, 270)
                self.made = [
                    *(rates, whole, whole / 7, whole * 0.1, 1.01**whole, 1 / whole, whole.sin()),
                    *(whole.float() / 7, whole.to(torch.float32), whole.type(torch.FloatTensor)),
                    *(torch.arange(0, 300, 0.7), torch.full((2,), 0.1), torch.full((2,), 1)),
                    *(torch.tensor([0.1]), torch.tensor(np.ones(2, "f4")), torch.hann_window(9)),
                    *(torch.Tensor([0.1]), torch.Tensor(3).uniform_(), torch.FloatTensor([0.1])),
                    *(torch.randn(3), torch.where(whole > 255, 0.1, 0.2), (whole > 255) * 0.1),
                    *(torch.zeros(2, dtype=torch.float32), whole.to(torch.get_default_dtype())),
                ]

    torch.manual_seed(0)
    ours = at.sync.load_pretrained(Making, folder, dtype=dtype)
    torch.manual_seed(0)
    theirs = Making.from_pretrained(folder, dtype=dtype)
    torch.testing.assert_close(ours.made, theirs.made, rtol=0, atol=0)


@pytest.mark.parametrize("calls", range(6))
def test_a_build_that_is_stopped_as_it_begins_leaves_nothing_swapped(folder, calls, monkeypatch):
    before, left = (tf.PreTrainedModel.tie_weights, torch.get_default_dtype), iter(range(calls))

    def checkpoint():
        if next(left, None) is None:
            raise InterruptedError

    monkeypatch.setattr(adopt, "job_checkpoint", checkpoint)
    with pytest.raises(InterruptedError) as _kept:
        at.sync.load_pretrained(LM, folder, dtype="bfloat16")
    assert (tf.PreTrainedModel.tie_weights, torch.get_default_dtype) == before
