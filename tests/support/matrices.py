"""Settings and options for a short `iostall matrix`."""

from pathlib import Path

# The gate is wide, so that a noisy machine asks for no further rounds.
SMALL = """
run = {trial = "0.6s", rounds = 1}
training = {compute = "6ms", collective_size = "64KiB"}
dataset = {size_per_node = "8MiB", file_size = "1MiB", request_size = "128KiB", clients = 1, queue_depth = 2}
checkpoint = {size_per_node = "4MiB"}
gate = {training_degradation = "100%", step_p95_increase = "1000000%"}
"""
ENDLESS = SMALL.replace("rounds = 1", "rounds = 1000")


def options(*more, config=SMALL):
    Path("matrix.toml").write_text(config)
    return ["--config", "matrix.toml", "--json", "-o", "rec", *more]


def until(process, progress):
    assert any(progress in line for line in process.stderr)
