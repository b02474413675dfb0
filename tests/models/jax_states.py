"""What test_jax_states.py runs, on two devices."""

import asyncio
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import asyncio_tensors as at

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
SHARDED = NamedSharding(Mesh(jax.devices(), ["x"]), PartitionSpec("x"))
OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 10)))


def start(seed):
    values = np.random.default_rng(seed).random((3, 4, 4), "f4")
    weights = {"a": jax.device_put(values[0], SHARDED), "b": jax.device_put(values[1], SHARDED)}
    weights["c"] = jnp.asarray(values[2].astype("bfloat16"))
    return {"weights": weights, "optimizer": OPTIMIZER.init(weights), "key": jax.random.key(seed)}


@partial(jax.jit, donate_argnums=0)
def update(state):
    key, own = jax.random.split(state["key"])
    inputs, weights = jax.random.normal(own, (4,)), state["weights"]
    grads = jax.grad(lambda w: jnp.square(w["a"] @ w["b"] @ w["c"] @ inputs).sum())(weights)
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], weights)
    return {"weights": optax.apply_updates(weights, updates), "optimizer": optimizer, "key": key}


def bits(state):
    state = {**state, "key": jax.random.key_data(state["key"])}
    return jax.tree.structure(state), [np.array(each).tobytes() for each in jax.tree.leaves(state)]


def training_resumes(checkpoints):
    checkpoints.save(2, state := update(update(start(0))))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    expected = bits(update(update(state)))
    for out in start(1), shapes:
        assert bits(update(update(checkpoints.load(out=out)))) == expected
    found = checkpoints.load(out=start(1), device="cpu:0")
    assert found["weights"]["a"].sharding == SHARDED
    assert not found["optimizer"][1][0].count.committed
    count, mean, _ = checkpoints.load()["optimizer"][1][0]
    assert (count, type(mean["a"])) == (2, np.ndarray)


def types_come_back(checkpoints):
    tied = jnp.ones(64)
    state = [jnp.asarray(0.5), jnp.bfloat16, jax.random.key(1, impl="rbg"), tied, tied, jnp.ones(0)]
    checkpoints.save(3, state, {"loss": tied.sum()})
    out = [jnp.zeros(()), jnp.int8, jax.random.key(0, impl="rbg"), tied * 0, tied * 0, jnp.ones(0)]
    found = checkpoints.load(out=out)
    assert repr(found) == repr(state)
    add = jax.jit(lambda each: each + 1, donate_argnums=0)
    assert (add(found[3])[0], found[4][0], checkpoints.metrics()[3]) == (2, 1, {"loss": 64})
    for place, wrong in (0, jnp.zeros(2)), (0, jnp.zeros((), int)), (2, jnp.zeros(4, "uint32")):
        with pytest.raises(ValueError, match=rf"does not fit out\[{place}\]"):
            checkpoints.load(out=[*out[:place], wrong])


async def an_array_is_waited_for_off_the_loop(folder):
    """On a CPU, nothing keeps a computation pending for certain, so one is said to be."""
    array, threads = jnp.ones(2), []

    def wait(value, wait=jax.block_until_ready):
        threads.append(threading.current_thread())
        return wait(value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(array), "is_ready", lambda _: False)
        patch.setattr(jax, "block_until_ready", wait)
        async with at.Checkpoints(folder) as checkpoints:
            await checkpoints.save(4, array)
            await checkpoints.load(out=array)
    assert [each is threading.main_thread() for each in threads] == [False, False]


if __name__ == "__main__":
    with at.sync.Checkpoints(sys.argv[1]) as run:
        training_resumes(run)
        types_come_back(run)
    asyncio.run(an_array_is_waited_for_off_the_loop(sys.argv[1]))
