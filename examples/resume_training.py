"""Trains with background checkpoints, is stopped by SIGTERM, and resumes bit for bit.

It needs torch.
"""

import signal
import tempfile
import threading

import torch

import asyncio_tensors as at

STEPS = 60


def train(folder: str, preempted_at: int | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    # The handler may run in the middle of an update, so it only asks for a save at the step's end.
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())

    with at.sync.Checkpoints(folder, keep=2) as checkpoints:
        done = 0
        if steps := checkpoints.steps():
            done = steps[-1]
            state = checkpoints.load(out={"model": model.state_dict()})  # in place
            optimizer.load_state_dict(state["optimizer"])
            torch.set_rng_state(state["random"])
            print(f"resumed after step {done}")

        for step in range(done + 1, STEPS + 1):
            inputs = torch.randn(32, 16)
            (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            if step == preempted_at:
                signal.raise_signal(signal.SIGTERM)  # as a cluster's scheduler would
            optimizer.step()
            optimizer.zero_grad()

            stop = stopping.is_set()
            if stop or step % 10 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                checkpoints.save(step, {**state, "random": torch.get_rng_state()})
            if stop:
                break
    return model  # leaving the block has waited for the last save


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        whole = train(f"{root}/whole")
        train(f"{root}/stopped", preempted_at=37)
        resumed = train(f"{root}/stopped")
    pairs = zip(whole.parameters(), resumed.parameters(), strict=True)
    print("the same bits as an unbroken run:", all(torch.equal(*pair) for pair in pairs))
