"""Trains with a framework, loses the local disk, and resumes: saving_frameworks.py lightning|trainer|accelerate"""

import os
import shutil
import sys
from pathlib import Path

import torch

import iostall
from tests.support.checkpointing import SLOW
from tests.support.running import iostall as command
from tests.support.running import wait_for

DATA = [{"x": torch.full((4,), float(n)), "labels": torch.ones(1)} for n in range(6)]


def lightning():
    import lightning as pl

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch["x"]).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(folder, epochs, strategy="auto", devices=1, callbacks=(), **options):
        checkpointer = iostall.Checkpointer(folder, "local")
        model = Model()
        saver = pl.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        plugins = [checkpointer.lightning_io()]
        callbacks = [saver, *callbacks]
        trainer = pl.Trainer(
            max_epochs=epochs, strategy=strategy, devices=devices, plugins=plugins, callbacks=callbacks, **quiet
        )
        trainer.fit(model, torch.utils.data.DataLoader(DATA, 2), **options)
        checkpointer.close()
        return model.layer.weight

    class Reloads(pl.Callback):
        """Each rank reads the checkpoint as soon as its fit has ended."""

        def teardown(self, trainer, model, stage):
            assert torch.equal(Model.load_from_checkpoint("forked/last.ckpt").layer.weight, model.layer.weight)

    forked = fit("forked", 2, "ddp_fork", 2, [Reloads()])  # first: a process that has run autograd cannot fork
    assert not torch.equal(forked, Model().layer.weight)
    assert os.path.exists("forked/last.ckpt")
    fit("run", 2)
    assert sorted(name for name in os.listdir("run") if name.endswith(".ckpt")) == ["epoch=1-step=6.ckpt", "last.ckpt"]
    assert sum(name.startswith("step-") for name in os.listdir("run")) == 2
    shutil.rmtree("local")
    resumed = fit("run", 4, ckpt_path="last")
    assert torch.equal(resumed, fit("straight", 4))
    for name in ("last.ckpt", "epoch=3-step=12.ckpt"):
        assert torch.equal(Model.load_from_checkpoint(f"run/{name}", weights_only=True).layer.weight, resumed)


def trainer():
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class PushCheckpoints(transformers.TrainerCallback):
        def __init__(self, destination):
            self.destination = destination

        def on_save(self, args, state, control, **_):
            folder = f"{args.output_dir}/checkpoint-{state.global_step}"
            command("checkpoint", "push", "--no-wait", folder, f"{self.destination}/").check_returncode()

        def on_train_end(self, args, state, control, **_):
            command("checkpoint", "drain", self.destination).check_returncode()

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().sum()}

    def fit(folder, steps, **options):
        torch.manual_seed(0)
        schedule = {"max_steps": steps, "save_steps": 1, "save_total_limit": 1, "lr_scheduler_type": "constant"}
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=2, report_to=[], use_cpu=True, **schedule
        )
        model = Model(4, 1)
        transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[PushCheckpoints(folder)]).train(**options)
        shutil.rmtree("out")
        return model.weight

    fit("run", 2)
    assert sorted(os.listdir("run")) == ["checkpoint-1", "checkpoint-2"]
    assert torch.equal(fit("run", 4, resume_from_checkpoint=get_last_checkpoint("run")), fit("straight", 4))


def accelerate():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    def start(project):
        naming = ProjectConfiguration(project, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(project_config=naming, cpu=True)
        return accelerator, accelerator.prepare(torch.nn.Linear(1000, 1000))

    def push(folder, *options):
        command("checkpoint", "push", "--no-wait", folder, "run/checkpoints/", *options).check_returncode()

    def resumed_bias(project):
        accelerator, model = start(project)
        accelerator.load_state()
        return model.bias[0].item()

    os.mkdir("run")
    Path("slow.toml").write_text(SLOW + 'recovery_objective = "1d"')
    accelerator, model = start("out")
    for step in range(3):  # the third save rotates the first away
        torch.nn.init.constant_(model.bias, step)
        folder = accelerator.save_state()
        if step < 2:
            push(folder)
    command("checkpoint", "drain").check_returncode()
    push(folder, "--policy", "slow.toml")
    wait_for(lambda: list(Path("run").rglob(".iostall-part-*")))
    assert (resumed_bias("out"), resumed_bias("run")) == (2, 1)  # while the third is being flushed
    command("checkpoint", "drain").check_returncode()
    assert (resumed_bias("run"), os.listdir("run")) == (2, ["checkpoints"])
    command("checkpoint", "push", "out/checkpoints", "whole/").check_returncode()
    assert resumed_bias("whole") == 2


{"lightning": lightning, "trainer": trainer, "accelerate": accelerate}[sys.argv[1]]()
