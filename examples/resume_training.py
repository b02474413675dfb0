"""Fine-tunes on a weighted mix with augmentation, is killed, and resumes bit for bit.

It keeps its best step, and exports that for `from_pretrained`. It needs torch and transformers.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir

import numpy as np
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel

import asyncio_tensors as at

VOCABULARY, CONTEXT, BATCH, STEPS = 32, 12, 16, 40


def prepare() -> None:
    """Stand-ins for a pretrained model, and for two corpora: one counts by ones, one by twos."""
    config = GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained("base")
    for name, stride, rows in ("web", 1, 500), ("books", 2, 50), ("held_out", 2, 32):
        starts = np.random.default_rng(rows).integers(VOCABULARY, size=(rows, 1))
        tokens = (starts + stride * np.arange(CONTEXT)) % VOCABULARY
        at.sync.save(f"{name}.safetensors", {"tokens": tokens})


def corrupt(batch: dict, rng: np.random.Generator) -> dict:
    tokens = batch["tokens"]
    noise = rng.integers(VOCABULARY, size=tokens.shape)
    return {"input_ids": np.where(rng.random(tokens.shape) < 0.1, noise, tokens), "labels": tokens}


@torch.no_grad()
def evaluate(model: torch.nn.Module) -> float:
    tokens = at.to_torch(at.sync.load("held_out.safetensors"))
    return model.eval()(tokens, labels=tokens).loss.item()


def train(run: str, killed_at: int | None = None) -> None:
    torch.manual_seed(0)
    model = at.sync.load_pretrained(GPT2LMHeadModel, "base")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [0.75 * STEPS], gamma=10)  # too high
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule}
    corpora = [at.sync.scan(f"{name}.safetensors") for name in ("web", "books")]
    data = at.Dataset.mix(corpora, weights=[0.7, 0.3], rows=BATCH * STEPS)

    with at.sync.Checkpoints(run, keep=1, best="loss") as checkpoints:
        state = {"step": 0, "data": None}
        if checkpoints.steps():
            state = checkpoints.load(out=objects)
            torch.set_rng_state(state["random"])  # for dropout
            print(f"resumed after step {state['step']}")

        options = {"shuffle": True, "random_transform": corrupt, "resume": state["data"]}
        with data.iter_batches(BATCH, **options) as batches:
            for step, batch in enumerate(batches, state["step"] + 1):
                model.train()(**at.to_torch(batch)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if step % 10 == 0:
                    rest = {"step": step, "data": batches, "random": torch.get_rng_state()}
                    checkpoints.save(step, objects | rest, metrics={"loss": evaluate(model)})
                if step == killed_at:
                    checkpoints.wait()  # only so that this example always resumes from step 20
                    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    prepare()
    job = multiprocessing.get_context("fork").Process(target=train, args=("killed", 27))
    job.start()
    job.join()
    print("killed" if job.exitcode == -signal.SIGKILL else "not killed")
    train("killed")
    train("whole")

    with at.sync.Checkpoints("killed", best="loss") as checkpoints:
        ours, theirs = (
            each.load(only=["model"])["model"]
            for each in (checkpoints, at.sync.Checkpoints("whole"))
        )
        print("the same bits as an unbroken run:", all(ours[k].equal(theirs[k]) for k in theirs))
        best, metrics = checkpoints.load("best", only=["step"])["step"], checkpoints.metrics()
    print(f"the best step is {best}; kept are {list(metrics)}")

    command = f"asyncio_tensors convert killed/step-{best:08} export --subtree model"
    subprocess.run([sys.executable, "-m", *command.split()], check=True)
    loss = evaluate(GPT2LMHeadModel.from_pretrained("export"))
    print("the export gives its loss:", abs(loss - metrics[best]["loss"]) < 1e-5)


if __name__ == "__main__":
    torch.set_num_threads(1)  # torch's threads do not survive a fork
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
