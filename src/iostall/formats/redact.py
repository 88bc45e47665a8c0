"""Reduces a command line to the words that are known to be harmless.

Any value may be a secret, whatever its option is called, so a word is hidden unless a rule here keeps it. The rules
look at the text alone: asking whether a word is a file could block on a mount that hangs.
"""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence

from iostall.formats.harmless_values import names_a_secret

HIDDEN = "<redacted>"

_PLAIN_PATH = re.compile(r"[\w./+~-]+")
_SCRIPT = re.compile(r"(?!-)[\w./+~-]+\.(?:py|sh|bash|sbatch|slurm)")
_MODULE = re.compile(r"[A-Za-z_][\w.]*")

# Programs, modules and subcommands that start another program.
_SHELL = re.compile(r"(?:ba|da|z|k)?sh")
_PYTHON_LAUNCHER = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|torch\.distributed\.(?:run|launch)")
_OTHER_LAUNCHERS = frozenset(
    {"srun", "mpirun", "mpiexec", "horovodrun", "composer", "fabric", "uv", "poetry", "pixi", "conda", "micromamba"}
    | {"apptainer", "singularity", "docker", "env", "exec", "nice", "nohup", "numactl", "taskset", "time", "timeout"}
    | {"nsys", "iostall"}
)
_SUBCOMMANDS = frozenset({"run", "launch", "profile", "watch", "import", "matrix", "probe"})
_SHELL_WORDS = frozenset({"&&", "||", "|", ";", "&", "cd", "export", "source"})
_QUOTED_WORD = re.compile(r"""(?:[^ \t\r\n'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.S)  # as shlex finds them

# Names are made of words, such as adam_beta1, wandbKey or HF_HOME. A random token is not.
_WORD = r"(?:\d{0,2}[a-z]{1,16}(?:[A-Z][a-z]{1,15}){0,4}\d{0,2}|[A-Z]{1,16}\d{0,2}|\d{1,2})"
_NAME = rf"(?=[A-Za-z]){_WORD}(?:[_.-]{_WORD}){{0,9}}"
_OPTION = re.compile(rf"--{_NAME}|-[A-Za-z]|--")
_LAUNCHER_OPTION = re.compile(r"-np|-[elux]{1,3}c")
_SETTING = re.compile(rf"(?:--|\+\+?)?{_NAME}")

# A number can be a PIN, so it is kept only as the value of one of these options.
_LAUNCHER_COUNTS = frozenset(
    {"n", "N", "np", "nodes", "nnodes", "node_rank", "ntasks", "ntasks_per_node", "nproc_per_node", "gpus_per_node"}
    | {"num_gpus", "num_nodes", "num_processes", "num_machines", "machine_rank", "max_restarts", "pid", "job"}
)
_TRAINING_NUMBERS = frozenset(
    {"workers", "num_workers", "dataloader_num_workers", "prefetch_factor", "batch_size", "micro_batch_size"}
    | {"global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps", "epochs", "steps"}
    | {"max_steps", "save_steps", "lr", "learning_rate"}
)
_NUMBER = re.compile(r"\d{1,9}(?:[.:]\d{1,9})?(?:e-?\d{1,2})?|auto|gpu|cpu")


IsHarmless = Callable[[str, str], bool]  # is given a value, and the name of its option or ""


def redact_command(
    command: Sequence[str], mount_points: Collection[str] = (), is_harmless: IsHarmless | None = None
) -> list[str]:
    """Returns as many words as the command has. A path keeps only its mount point, if ``mount_points`` lists it."""
    if not command:
        return []
    return [redact_program(command[0]), *_Arguments(command[0], mount_points, is_harmless).redact(command[1:])]


def redact_program(word: str) -> str:
    """Redacts a command's first word, which by mistake may be a whole quoted command or KEY=value."""
    if _PLAIN_PATH.fullmatch(word):
        return word
    start = re.match(r"[\w./+~-]+[= ]", word)
    return start[0] + HIDDEN if start else HIDDEN


def program_of(redacted: Sequence[str]) -> str:
    """What a command runs in the end: its last script or module, or else its first word. Folders are left out."""
    words = " ".join(redacted).split()
    program = words[0] if words else ""
    for previous, word in itertools.pairwise(words):
        if _SCRIPT.fullmatch(word) or (previous in ("-m", "--module") and _MODULE.fullmatch(word)):
            program = word
    return re.sub(r"^python[\d.]*$", "python", os.path.basename(program))


def _is_launcher(word: str) -> bool:
    name = os.path.basename(word)
    is_known = name in _OTHER_LAUNCHERS or _SHELL.fullmatch(name) or _PYTHON_LAUNCHER.fullmatch(name)
    return bool(is_known and _PLAIN_PATH.fullmatch(word))


def _detach_semicolon(word: re.Match[str]) -> str:
    """The `;` in `cd data; python train.py` is the shell's, and must stay when the word before it is hidden."""
    return re.sub(r"(?<=[^\\;]);\Z", " ;", word[0])


class _Arguments:
    """Reads the words after a program. More is known about those of a launcher than about those of the user's code."""

    def __init__(
        self, program: str, mount_points: Collection[str], is_harmless: IsHarmless | None, *, is_in_shell: bool = False
    ) -> None:
        # The launcher whose arguments are being read. It is empty while they belong to the user's own code.
        self._launcher = os.path.basename(program) if _is_launcher(program) else ""
        self._mount_points = mount_points
        self._is_harmless = is_harmless
        self._is_in_shell = is_in_shell

    def redact(self, words: Sequence[str]) -> list[str]:
        kept = []
        option = ""  # the word before, if this one may be its value
        for word in words:
            kept.append(self._word(word, option))
            is_option = word.startswith("-") and "=" not in word and word != "--"
            is_name_of_secret = _SETTING.fullmatch(word) and names_a_secret(word)  # as in `DB.PASSWORD 1234`, for yacs
            option = word if is_option or is_name_of_secret else ""
        return kept

    def _word(self, word: str, option: str) -> str:
        if _SHELL.fullmatch(self._launcher) and re.fullmatch(r"-[a-z]*c", option):
            self._launcher = ""
            return self._shell_text(word)
        if _PYTHON_LAUNCHER.fullmatch(self._launcher) and option in ("-m", "--module") and _MODULE.fullmatch(word):
            self._launcher = word if _is_launcher(word) else ""
            return word
        if self._launcher.startswith("python") and option == "-c":
            self._launcher = ""
            return HIDDEN
        if _OPTION.fullmatch(word) or (self._launcher and _LAUNCHER_OPTION.fullmatch(word)):
            return word
        if _is_launcher(word) and (self._launcher or not option):
            self._launcher = os.path.basename(word)
            return word
        if self._launcher and _SCRIPT.fullmatch(word):
            self._launcher = ""
            return word
        if (self._launcher and word in _SUBCOMMANDS) or (self._is_in_shell and word in _SHELL_WORDS):
            return word
        name, _, value = word.partition("=")
        # Base64 ends in "=", and an option's value may hold one anywhere. Neither is a setting.
        if value.strip("=") and _SETTING.fullmatch(name) and (name.startswith("--") or not option):
            return f"{name}={self._value(value, name)}"
        return self._value(word, option)

    def _value(self, value: str, option: str) -> str:
        name = option.lstrip("-+").rpartition(".")[2].replace("-", "_")
        is_count = name in _TRAINING_NUMBERS or (self._launcher and name in _LAUNCHER_COUNTS)
        if is_count and _NUMBER.fullmatch(value):
            return value
        # A password may be `test`, or the name of a folder that happens to exist.
        if self._is_harmless and not names_a_secret(name) and self._is_harmless(value, name):
            return value
        point = ""
        for candidate in self._mount_points:
            contains_value = f"{value}/".startswith(f"{candidate}/")
            if contains_value and _PLAIN_PATH.fullmatch(candidate) and len(candidate) > len(point):
                point = candidate
        if not point:
            return HIDDEN
        return point if value == point else f"{point}/{HIDDEN}"

    def _shell_text(self, text: str) -> str:
        """Redacts the text after `sh -c`. Its first word counts as an argument. A nested `sh -c` is hidden whole."""
        if self._is_in_shell:
            return HIDDEN
        text = text.replace("\\\n", "")  # as the shell joins continued lines
        text = _QUOTED_WORD.sub(_detach_semicolon, text)
        try:
            words = shlex.split(text)
        except ValueError:
            return HIDDEN
        kept = _Arguments("exec", self._mount_points, self._is_harmless, is_in_shell=True).redact(words)
        if not self._is_harmless:
            return " ".join(kept)
        # To run again, the text needs its line breaks, and the quotes of the words that are kept.
        spellings = _QUOTED_WORD.findall(text)
        if len(spellings) != len(words):
            return HIDDEN
        shown = (spelling if new == word else new for spelling, word, new in zip(spellings, words, kept, strict=True))
        return _QUOTED_WORD.sub(lambda _: next(shown), text).replace("\t", " ")
