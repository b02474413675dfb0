"""Published models give the same outputs through `load_pretrained` as through `from_pretrained`.

TENSORS_NEED_MODELS=1 downloads three small ones, and TENSORS_NEED_MODELS=all the rest as well,
which is 3 GB. DETR then needs timm.
"""

import os
import wave
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at

if not (WANTED := os.environ.get("TENSORS_NEED_MODELS")):
    pytest.skip("set TENSORS_NEED_MODELS=1 to download three models", allow_module_level=True)

import huggingface_hub
import transformers

from .pretrained import assert_same_model

pytestmark = pytest.mark.timeout(600)

SMALL = {
    "facebook/dinov2-small": "AutoModel",
    "microsoft/resnet-50": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}
REST = {
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/flan-t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "facebook/detr-resnet-50": "AutoModelForObjectDetection",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
MODELS = SMALL | REST if WANTED == "all" else SMALL


def downloaded(name):
    files = ["*.json", "merges.txt", "model.safetensors"]
    return huggingface_hub.snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")


@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_are_those_of_from_pretrained(name):
    kind, folder = getattr(transformers, MODELS[name]), downloaded(name)
    assert_same_model(at.sync.load_pretrained(kind, folder), kind.from_pretrained(folder))


def test_whisper_from_the_hub_transcribes():
    """The recording is synthetic: `flite -voice slt -t "The weather is nice today."`."""
    processor = transformers.AutoProcessor.from_pretrained(downloaded("openai/whisper-tiny"))
    kind = transformers.AutoModelForSpeechSeq2Seq
    model = at.sync.load_pretrained(kind, "hf://openai/whisper-tiny")
    with wave.open(str(Path(__file__).with_name("speech.wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    [text] = processor.batch_decode(
        model.generate(features, language="en"), skip_special_tokens=True
    )
    assert text.strip() == "The weather is nice today."
    assert model.name_or_path == "openai/whisper-tiny"
