"""The values on a command line that are too plain to be secrets, and that the report's next command may show."""

import re

_SMALL_NUMBER = re.compile(r"-?(\d{1,3}|0?\.\d{1,4}|\d\.\d{1,2}|\d(\.\d{1,2})?e-\d{1,2})")  # shorter than any PIN
_NUMBER = re.compile(r"\d{1,9}|\d{1,3}(_\d{3}){1,2}")
# The last word of an option's name, if its value is a count.
_COUNTS = frozenset(
    {"steps", "step", "iters", "epochs", "size", "length", "len", "interval", "every", "samples", "tokens", "limit"}
    | {"dim", "embd", "width", "layers", "classes", "resolution", "warmup", "port", "timeout"}
)
_SETTINGS = frozenset(
    {"true", "false", "yes", "no", "none", "null", "auto", "all", "steps", "epoch", "best", "last", "latest"}
    | {"cpu", "gpu", "cuda", "nccl", "gloo", "ddp", "fsdp", "c10d", "static", "localhost", "127.0.0.1"}
    | {"bf16", "fp16", "fp32", "bfloat16", "float16", "float32", "bf16-mixed", "16-mixed", "sdpa", "eager"}
    | {"adam", "adamw", "adamw_torch", "sgd", "cosine", "linear", "constant", "wandb", "tensorboard"}
    | {"train", "fit", "validate", "test", "resume", "scratch"}
)
# The end of an option's name, if its value is a secret however plain it looks. --token-file names a file, and
# --max-tokens a count.
_SECRET_NAME = re.compile(
    r"(?:(?:key|secret|pass(?:w(?:or)?d|phrase|code)|pwd?|(?<![a-z])pin|otp|cred(?:ential)?)s?|token|pass|auth)_?\d*$",
    re.I,
)


def names_a_secret(option: str) -> bool:
    return bool(_SECRET_NAME.search(option))


def is_plain_value(value: str, option: str) -> bool:
    """``option`` is the name without its dashes, and with _ between its words."""
    is_count = option.rpartition("_")[2] in _COUNTS and _NUMBER.fullmatch(value)
    return bool(is_count or _SMALL_NUMBER.fullmatch(value) or value.lower() in _SETTINGS)
