"""An ordinary fine-tune with Hugging Face's Trainer. It knows nothing of iostall.

python finetune.py MODEL DATASET OUTPUT
"""

import sys
import time

import torch
from datasets import load_from_disk
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class EpochTimes(TrainerCallback):
    """An epoch ends with its last step, so a save counts for the epoch after it."""

    def on_train_begin(self, args, state, control, **_):
        self.started = time.monotonic()

    def on_epoch_end(self, args, state, control, **_):
        now = time.monotonic()
        print(f"epoch {state.epoch:.0f}: {now - self.started:.2f} s", flush=True)
        self.started = now


def crop(documents):
    """Takes a passage from each document."""
    start = torch.randint(len(documents[0]["input_ids"]) - 64, ())
    tokens = torch.stack([document["input_ids"][start : start + 64] for document in documents])
    return {"input_ids": tokens, "labels": tokens}


model, dataset, output = sys.argv[1:]
Trainer(
    model=AutoModelForCausalLM.from_pretrained(model),
    args=TrainingArguments(output, num_train_epochs=6, save_strategy="epoch", disable_tqdm=True, report_to="none"),
    train_dataset=load_from_disk(dataset).with_format("torch"),
    data_collator=crop,
    callbacks=[EpochTimes()],
).train()
