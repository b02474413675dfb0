"""A FastAPI model server that starts from URLs, and swaps in new weights while it answers.

python examples/load_model.py

New weights are loaded into a second module, on the event loop that serves the requests, and cast to
bfloat16 on the way. One assignment then swaps the modules, so no reply mixes two versions. A model
of transformers comes from a folder on the same server, with its configuration and generation
settings. It needs torch, transformers, FastAPI and httpx.
"""

import asyncio
import socket
import tempfile
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import torch
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.staticfiles import StaticFiles
from transformers import AutoModelForCausalLM, GPT2Config, logging

import asyncio_tensors as at

VERSIONS = ["v1.safetensors", "v2.pt"]


def network() -> torch.nn.Module:
    layers = [torch.nn.Linear(512, 512) for _ in range(16)]
    return torch.nn.Sequential(torch.nn.Embedding(100, 512), *layers, torch.nn.Linear(512, 4))


@torch.inference_mode()
def scores(model: torch.nn.Module, token: int) -> list[float]:
    return model(torch.tensor(token)).tolist()


def language_model() -> torch.nn.Module:
    config = GPT2Config(vocab_size=100, n_embd=48, n_layer=2, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(max_new_tokens=5, no_repeat_ngram_size=1, pad_token_id=0)
    return model


def continuation(model: torch.nn.Module, token: int) -> list[int]:
    return model.generate(torch.tensor([[token]]))[0].tolist()


def service(store: str, first: str, cache: Path) -> FastAPI:
    async def load(version: str) -> None:
        with torch.device("meta"):  # no memory yet, and no time spent on random values
            model = network().eval()
        options = {"cache_dir": cache}
        await at.load_model(model, f"{store}/{version}", dtype="bfloat16", storage_options=options)
        app.state.current = version, model

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        await load(first)
        app.state.writer = await at.load_pretrained(AutoModelForCausalLM, f"{store}/writer")
        yield

    app, swapping = FastAPI(lifespan=lifespan), asyncio.Lock()

    @app.get("/scores/{token}")
    async def predict(token: int) -> dict:
        version, model = app.state.current  # this request keeps the module that it began with
        return {"version": version, "scores": await asyncio.to_thread(scores, model, token % 100)}

    @app.get("/continuation/{token}")
    async def write(token: int) -> list[int]:
        return await asyncio.to_thread(continuation, app.state.writer, token % 100)

    @app.put("/weights/{version}")
    async def swap(version: str) -> dict:
        try:
            async with swapping:
                await load(version)
        except (at.TensorIOError, OSError, KeyError, ValueError) as error:
            raise HTTPException(422, str(error)) from error  # the old weights go on serving
        return {"version": version}

    return app


@asynccontextmanager
async def serving(app: FastAPI):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def main(folder: Path) -> None:
    models = {version: network() for version in VERSIONS}
    await at.save(folder / VERSIONS[0], models[VERSIONS[0]].state_dict())
    torch.save(models[VERSIONS[1]].state_dict(), folder / VERSIONS[1])
    await at.save(folder / "other.safetensors", torch.nn.Linear(3, 3).state_dict())
    (writer := language_model()).save_pretrained(folder / "writer")
    expected = {version: scores(model.bfloat16(), 7) for version, model in models.items()}
    files, replies, swapping = FastAPI(), Counter(), True
    files.mount("/", StaticFiles(directory=folder))

    async def ask() -> None:
        reply = (await client.get("/scores/7")).json()
        replies[reply["version"] if reply["scores"] == expected[reply["version"]] else "torn"] += 1

    async def keep_asking() -> None:
        while swapping:
            await ask()

    async with (
        serving(files) as store,
        serving(service(store, VERSIONS[0], folder / "cache")) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client,
        asyncio.TaskGroup() as clients,
    ):
        for _ in range(4):
            clients.create_task(keep_asking())
        for version in VERSIONS[::-1] * 2:
            (await client.put(f"/weights/{version}")).raise_for_status()
            await ask()
        refusal = await client.put("/weights/other.safetensors")
        swapping = False
        tokens = (await client.get("/continuation/7")).json()
    print(
        f"The language model writes {tokens}, as it did before: {tokens == continuation(writer, 7)}"
    )
    print(f"Swapped the weights 4 times under {replies.total()} requests; {replies['torn']} torn.")
    print("A file that does not fit is refused, and the old weights stay:\n ", refusal.text[:200])


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
