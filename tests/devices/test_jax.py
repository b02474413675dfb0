"""JAX arrays on several devices, which have no one block of memory to export."""

import importlib.util

import pytest

from ..support.children import python


@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="JAX is not installed")
def test_sharded_and_replicated_arrays_are_gathered(tmp_path):
    code = """if True:
        import asyncio, sys, jax, numpy as np, pytest, asyncio_tensors as at
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        mesh, values = Mesh(jax.devices(), ["x"]), np.arange(12).reshape(4, 3).astype("bfloat16")
        for spec in PartitionSpec("x"), PartitionSpec():
            array = jax.device_put(values, NamedSharding(mesh, spec))
            at.sync.save(sys.argv[1], {"a": array})
            at.testing.assert_close([at.sync.load(sys.argv[1]), array], [values, values])
            with pytest.raises(TypeError, match="cannot share its memory"):
                at.sync.load(sys.argv[1], out=array)
    """
    result = python("-c", "import asyncio_tensors.testing\n" + code, tmp_path / "a", text=True)
    assert result.returncode == 0, result.stderr
