"""Harnesses for the parsers. Each module has `seeds()`, `check(data)`, `mutate` and `TOKENS`.

`check` returns whether the input was accepted, and raises where it has found a bug.
"""

PARSERS = (
    "npy",
    "frames",
    "safetensors",
    "index",
    "zip",
    "torch",
    "distributed",
    "tar",
    "gguf",
    "megengine",
    "kserve",
    "messages",
    "log",
)
