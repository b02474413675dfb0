"""The call. Only `progress` runs on the caller's thread."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

import numpy.typing as npt

from ..._api import Archive, DeviceLike, Operation, ProactorPool, Progress, blocking_twin
from ..._core import Limits, Overflow, quote, require
from ..._io import Access
from ..._runtime import Cancelled, Future, cancel_and_wait, wait_detached, wait_or_cancel
from ..placement import TorchDevice, torch_dtype
from .adopt import adopt
from .files import ModelFiles, checkpoint_names
from .settings import settings_of
from .state import Tensors

T = TypeVar("T")

_REFUSED = {
    "adapter_kwargs": "use from_pretrained",
    "cache_dir": "put it in storage_options",
    "device_map": "pass device=, or for several devices, use from_pretrained",
    "distributed_config": "shard the model, and use load_model",
    "force_download": "a cached file is used only if it is current",
    "gguf_file": "use from_pretrained",
    "local_files_only": "set HF_HUB_OFFLINE=1",
    "proxies": "set HTTPS_PROXY",
    "quantization_config": "use from_pretrained",
    "state_dict": "use from_pretrained",
    "token": "put it in storage_options",
    "torch_dtype": "pass dtype=",
    "tp_plan": "shard the model, and use load_model",
    "trust_remote_code": "import the model's class yourself, and pass that",
}
"""Options of `from_pretrained` that would have no effect, or a wrong one, each with a way round."""


def _checked(model_class: Any, options: dict[str, Any]) -> dict[str, Any]:
    families = {each.__name__ for each in getattr(model_class, "__mro__", ())}
    if not families & {"PreTrainedModel", "_BaseAutoModelClass"}:
        found = model_class.__name__ if families else f"a {type(model_class).__name__}"
        raise TypeError(
            f"model_class must be a model class of transformers, such as AutoModel, not {found}"
        )
    for name, advice in _REFUSED.items():
        if (value := options.pop(name, None)) is not None and (
            value is not False or name == "token"
        ):
            raise TypeError(f"load_pretrained does not take {quote(name)}; {advice}")
    return options


async def load_pretrained(
    model_class: Any,
    source: object,
    *,
    device: DeviceLike = None,
    dtype: npt.DTypeLike | None = None,
    strict: bool = True,
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    use_safetensors: bool | None = None,
    overflow: Overflow = "error",
    headers: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    pool: ProactorPool | None = None,
    progress: Progress = None,
    **options: Any,
) -> Any:
    """Load a transformers model as `model_class.from_pretrained` does, from a folder or a URL.

    The weights are cast and put on the device as they are read, and the model takes them with no
    copy. Its configuration and generation settings come from the same folder. No code from there
    is run. The arguments that are not listed here are those of `load`.

    Args:
        model_class: Such as `AutoModelForCausalLM` or `BertModel`.
        source: What `save_pretrained` wrote: a local folder, "hf://owner/repo", or a folder in a
            bucket or on a web server. A file in Hugging Face's cache is read from there.
        device: Where the model is to be; by default, on the CPU. "cuda" and "auto" mean torch's
            current GPU.
        dtype: That of torch or NumPy, or a name. None and "auto" mean the one that it was saved in.
            Layers that the model keeps in float32 stay so.
        strict: If false, weights that the source lacks are initialised anew. Those named
            `masked_spec_embed` or `num_batches_tracked` always are, since only training uses them.
        revision: A branch, tag or commit, for a source on the Hub.
        subfolder: Where the model is, inside the source.
        variant: Such as "fp16", for `model.fp16.safetensors`.
        use_safetensors: True reads only safetensors, and False only `pytorch_model.bin`.
        options: For `from_pretrained` and the configuration, such as `config`, `num_labels` or
            `attn_implementation`.

    Raises:
        FileNotFoundError: The source has no `config.json`, or no weights.
        KeyError: With `strict`, it lacks some of the model's weights.
        ValueError: A shape differs, or the model is quantized, has a PEFT adapter, or needs code
            from the source.
    """
    options = _checked(model_class, options)
    torch = require("torch", "torch", "load_pretrained")
    kind = None if isinstance(dtype, str) and dtype == "auto" else torch_dtype(torch, dtype)
    files = ModelFiles(source, Access(headers, storage_options), revision, subfolder)
    target = TorchDevice(torch, device)
    operation = Operation("bytes_read", pool, limits, progress, overflow)

    def in_torch(function: Callable[..., T], *args: Any) -> Future[T]:
        return operation.proactor.waiters.submit(target.thread.run, partial(function, *args))

    async with operation:
        destination = await target.open(operation)
        await files.read(operation, needs_config=options.get("config") is None)
        settings = await wait_or_cancel(in_torch(settings_of, model_class, files, options))
        names = checkpoint_names(variant, use_safetensors)
        if (named := getattr(settings.config, "transformers_weights", None)) is not None:
            names = [files.inside(named)]
        kind = kind or torch_dtype(torch, settings.config.dtype)
        async with AsyncExitStack() as last, AsyncExitStack() as stack:
            unopened = partial(Archive, (pool, limits, None), _format=None)
            archive = await files.open_checkpoint(names, unopened, stack)
            where = target.name or "cpu"
            tensors = await wait_or_cancel(
                in_torch(Tensors, torch, target.thread, archive, where, kind, overflow)
            )
            await operation.locate(tensors.outs.values(), destination)
            adopting = in_torch(adopt, torch, settings, tensors, files.name, strict)
            # It stops once nothing that it may wait for is left: the tensors, and the archive.
            last.push_async_callback(cancel_and_wait, [adopting])
            stack.callback(tensors.abandon)
            try:
                await archive._fill(operation, dict(tensors.outs), {}, until=adopting)
            except Cancelled:
                if not adopting.done:
                    raise
            else:
                tensors.arrive()
            return await wait_detached(adopting)


blocking_load_pretrained = blocking_twin(load_pretrained)
