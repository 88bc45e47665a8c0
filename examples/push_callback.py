"""Hugging Face Trainer saves to a local output_dir, and this flushes each checkpoint to shared storage.

    Trainer(..., callbacks=[PushCheckpoints("/shared/run1")]).train(get_last_checkpoint("/shared/run1"))

It is for checkpoints that one node holds whole.
"""

import subprocess

from transformers import TrainerCallback


class PushCheckpoints(TrainerCallback):
    def __init__(self, destination):
        self.destination = destination

    def on_save(self, args, state, control, **_):
        with args.main_process_first(local=False):  # it ends in a barrier, after which every rank's files are there
            pass
        if state.is_world_process_zero:
            folder = f"{args.output_dir}/checkpoint-{state.global_step}"
            subprocess.run(["iostall", "checkpoint", "push", "--no-wait", folder, f"{self.destination}/"], check=True)

    def on_train_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            subprocess.run(["iostall", "checkpoint", "drain", self.destination], check=True)
