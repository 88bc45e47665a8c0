"""frameworks.py trainer|accelerate|lightning. Each accumulates, validates and saves, and prints its own step count."""

import sys
import time

import torch


class Samples(torch.utils.data.Dataset):
    def __init__(self, length, delay=0.0):
        self.length = length
        self.delay = delay

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.delay)
        tokens = (torch.arange(8) + index) % 50
        return {"input_ids": tokens, "labels": tokens}


TRAIN = Samples(48, delay=0.03)
VALIDATION = Samples(8)


def small_model():
    return torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 1))


def trainer():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        eval_strategy="steps",
        eval_steps=5,
        save_steps=5,
        dataloader_num_workers=1,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    runner = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=TRAIN, eval_dataset=VALIDATION
    )
    return runner.train().global_step


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=True)
    model = small_model()
    loaders = (torch.utils.data.DataLoader(dataset, 2) for dataset in (TRAIN, VALIDATION))
    model, optimizer, loader, validation = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), *loaders
    )
    steps = 0
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["input_ids"]).mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            steps += 1
    for batch in validation:
        model(batch["input_ids"])
    accelerator.save_state("out")
    return steps


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small_model()

        def training_step(self, batch):
            return self.model(batch["input_ids"]).mean()

        def validation_step(self, batch):
            return self.training_step(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    runner = lightning.Trainer(
        max_epochs=1,
        accumulate_grad_batches=2,
        val_check_interval=12,
        logger=False,
        enable_progress_bar=False,
        accelerator="cpu",
    )
    runner.fit(
        Module(), torch.utils.data.DataLoader(TRAIN, 2, num_workers=1), torch.utils.data.DataLoader(VALIDATION, 2)
    )
    return runner.global_step


if __name__ == "__main__":
    print(f"steps={globals()[sys.argv[1]]()}")
