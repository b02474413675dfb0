"""transformers' configurations, made of a model's JSON files. All of it blocks."""

import json
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ..._core import FormatError, quote
from .files import ADAPTER, CONFIG, GENERATION, ModelFiles

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


class Settings(NamedTuple):
    """What `from_pretrained` is given in place of a folder.

    Attributes:
        model_class: It is no auto class, which could not do without a folder.
        options: Those of the caller's that the configuration did not take.
    """

    model_class: Any
    config: Any
    generation: Any
    options: dict[str, Any]


def _parsed(files: ModelFiles, name: str) -> dict[str, Any]:
    try:
        content = json.loads(files.texts[name].decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{files.label}: {name} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise FormatError(f"{files.label}: {name} holds a {type(content).__name__}, not an object")
    return content


def _refuse_kernels(label: str, stored: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """transformers would download and import the repository that an implementation names."""
    for key, value in stored.items():
        for option in _IMPLEMENTATIONS:
            if option in key and "/" in str(value) and not isinstance(options.get(option), str):
                raise ValueError(
                    f"{label}: {CONFIG} asks for the code in {quote(value)}, which is not run. "
                    f"Pass {option}= to choose that or another"
                )
        if isinstance(value, dict):
            _refuse_kernels(label, value, options)


def _refuse_quantized(label: str, config: Any) -> None:
    for each in config, config.get_text_config(decoder=True):
        if getattr(each, "quantization_config", None) is not None:
            raise ValueError(
                f"{label} is a quantized model, whose layers only transformers can fill; "
                "use from_pretrained"
            )


def _stored_config(
    transformers: Any, model_class: Any, files: ModelFiles, folder: str, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    stored = _parsed(files, CONFIG)
    _refuse_kernels(files.label, stored, options)
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    known = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if config_class is transformers.AutoConfig and "auto_map" in stored and not known:
        raise ValueError(
            f"{files.label}: the model type {quote(stored.get('model_type'))} needs the source's "
            "own code, which is not run. Import the model's class yourself, and pass that"
        )
    try:
        config, unused = config_class.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **options
        )
    except ValueError as error:
        raise ValueError(f"{files.label}: {str(error).replace(folder, files.name)}") from None
    return config, {k: v for k, v in options.items() if k in unused or k in _IMPLEMENTATIONS}


def _chosen(label: str, auto_class: Any, config: Any) -> tuple[Any, Any]:
    """The class that an auto class stands for, and the part of the configuration that it takes."""
    if type(config) not in auto_class._model_mapping:
        raise ValueError(
            f"{label} is a {quote(config.model_type)} model, "
            f"for which {auto_class.__name__} has no class"
        )
    chosen = auto_class._model_mapping[type(config)]
    if isinstance(chosen, (list, tuple)):
        named = (each for each in chosen if each.__name__ in (config.architectures or ()))
        chosen = next(named, chosen[0])
    text_only = chosen.config_class is config.sub_configs.get("text_config")
    return chosen, config.get_text_config() if text_only else config


def _stored_generation(kind: Any, files: ModelFiles, folder: str, options: dict[str, Any]) -> Any:
    if GENERATION not in files.texts:
        return kind.from_model_config(_parsed(files, CONFIG)) if CONFIG in files.texts else None
    _parsed(files, GENERATION)
    return kind.from_pretrained(folder, **{k: v for k, v in options.items() if k in vars(kind())})


def settings_of(model_class: Any, files: ModelFiles, options: Mapping[str, Any]) -> Settings:
    """transformers parses configurations only from files, so it is shown copies of them."""
    transformers, options = import_module("transformers"), dict(options)
    config, generation = options.pop("config", None), options.pop("generation_config", None)
    if not (config is None or isinstance(config, transformers.PreTrainedConfig)):
        raise TypeError(f"config must be a PreTrainedConfig, not {type(config).__name__}")
    if ADAPTER in files.texts and transformers.utils.is_peft_available():
        raise ValueError(f"{files.label} holds a PEFT adapter as well; use from_pretrained")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.texts.items():
            Path(folder, name).write_bytes(text)
        rest = options
        if config is None:
            config, rest = _stored_config(transformers, model_class, files, folder, options)
        _refuse_quantized(files.label, config)
        if not issubclass(model_class, transformers.PreTrainedModel):
            model_class, config = _chosen(files.label, model_class, config)
            options = rest  # as an auto class does, for the generation settings
        if generation is None and model_class.can_generate():
            generation = _stored_generation(transformers.GenerationConfig, files, folder, options)
    return Settings(model_class, config, generation, rest)
