"""Benchmarks of asyncio_tensors beside its peers. Run them with `python -m benchmarks`."""
