#!/usr/bin/env python3
"""Fine-tunes distilgpt2 on every rank, with Hugging Face's Trainer or with accelerate.

    torchrun --nproc-per-node 2 examples/hugging_face.py trainer
    torchrun --nproc-per-node 2 examples/hugging_face.py accelerate

Both libraries take Gloo or NCCL whatever backend they are given, but keep a process group that exists
already. So one line, before either is set up, is all that a program needs.
"""

import argparse
import json
import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

STEPS = 4
BATCH = 2
LEARNING_RATE = 1e-4


def with_trainer(model: Any, examples: Any) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=LEARNING_RATE,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=examples)
        trainer.train()
    return [it["loss"] for it in trainer.state.log_history if "loss" in it]


def with_accelerate(model: Any, examples: Any) -> list[float]:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    loader = torch.utils.data.DataLoader(examples, BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch in loader:
        optimizer.zero_grad()
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["trainer", "accelerate"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--backend", default="tensorlane")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("without torchrun's variables, these libraries train each rank by itself")

    dist.init_process_group(args.backend)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    # The text counts up through the vocabulary.
    starts = range(STEPS * BATCH * dist.get_world_size())
    rows = [torch.arange(start, start + 32) for start in starts]
    examples = [{"input_ids": it, "labels": it} for it in rows]
    losses = (with_trainer if args.library == "trainer" else with_accelerate)(model, examples)
    if dist.get_rank() == 0:
        print(f"Losses on {dist.get_backend()}: {json.dumps(losses)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
