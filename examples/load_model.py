"""Fill a torch model in place from a checkpoint, while the event loop goes on running.

python examples/load_model.py

It saves a small transformer, and loads it into another whose weights were never initialised. The
bytes go straight into the parameters, on the GPU if torch and CuPy both see one.
"""

import asyncio
import tempfile
from pathlib import Path

import torch

import asyncio_tensors as at


def transformer(device: str) -> torch.nn.Module:
    with torch.device(device):
        layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
        encoder = torch.nn.TransformerEncoder(layer, 4)
        return torch.nn.Sequential(torch.nn.Embedding(5000, 256), encoder).bfloat16().eval()


async def main(path: Path) -> None:
    device = (await at.open_device("auto")).name if torch.cuda.is_available() else "cpu"
    trained = transformer(device)
    await at.save(path, trained.state_dict(), metadata={"format": "pt"})

    model = transformer("meta").to_empty(device=device)
    loaded = await at.load_dict(path, out=model.state_dict())
    megabytes = sum(tensor.nbytes for tensor in loaded.values()) / 1e6
    print(f"Filled {len(loaded)} tensors, {megabytes:.1f} MB, on {device}.")

    tokens = torch.randint(5000, (2, 16), device=device)
    with torch.no_grad():
        torch.testing.assert_close(model(tokens), trained(tokens))
    print("Its outputs match those of the saved model.")

    model[0] = torch.nn.Embedding(6000, 256, device=device, dtype=torch.bfloat16)
    try:
        await at.load_dict(path, out=model.state_dict())
    except ValueError as error:
        print("A model that differs is refused before anything is written:\n ", error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "model.safetensors")))
