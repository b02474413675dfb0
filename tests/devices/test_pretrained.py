"""`load_pretrained` onto a device, with tiny models that are made here."""

from functools import partial

import pytest

import asyncio_tensors as at

torch = pytest.importorskip("torch")
tf = pytest.importorskip("transformers")

from ..models.pretrained import SIZES, WORDS, assert_same_model, llama, saved, t5_config  # noqa: E402
from .test_torch import GPU  # noqa: E402

pytestmark = pytest.mark.anyio

LM = tf.AutoModelForCausalLM
load = partial(at.load_pretrained, use_kernels=False)  # for a GPU, it would download some
anywhere = pytest.mark.parametrize("device", ["cpu:0", GPU])


def theirs(kind, folder, device, **options):
    return kind.from_pretrained(folder, **options).to("cpu" if device == "cpu:0" else device)


@anywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
async def test_weights_and_computed_buffers_are_on_the_device(tmp_path, device, dtype, pool):
    llama(tmp_path, max_shard_size="20KB")
    model = await load(LM, tmp_path, device=device, dtype=dtype, pool=pool)
    assert_same_model(model, theirs(LM, tmp_path, device, dtype=dtype))


@anywhere
async def test_layers_that_stay_in_float32(tmp_path, device, pool):
    saved(tmp_path, kind := tf.AutoModelForSeq2SeqLM, t5_config())
    model = await load(kind, tmp_path, device=device, dtype="float16", pool=pool)
    assert_same_model(model, theirs(kind, tmp_path, device, dtype=torch.float16))


@anywhere
def test_experts_are_joined_and_a_new_head_is_placed(tmp_path, device):
    config = tf.MixtralConfig(**SIZES, **WORDS, num_key_value_heads=2, num_local_experts=4)
    saved(tmp_path, LM, config)
    kind = tf.AutoModelForSequenceClassification
    torch.manual_seed(1)
    model = at.sync.load_pretrained(kind, tmp_path, device=device, strict=False, use_kernels=False)
    torch.manual_seed(1)
    expected = theirs(kind, tmp_path, device).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", [GPU])
async def test_the_model_is_complete_on_every_stream(tmp_path, device):
    llama(tmp_path)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        model = await load(LM, tmp_path, device="cuda", dtype="bfloat16")
    assert_same_model(model, theirs(LM, tmp_path, device, dtype=torch.bfloat16))
