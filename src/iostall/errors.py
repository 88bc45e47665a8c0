"""Errors that reach the user as one message. Only the command line prints them."""


class IostallError(Exception):
    """Bad input or usage. The message names the cause and, where there is one, the remedy."""

    exit_code = 2


class RecordingError(IostallError):
    """A recording is missing, damaged, foreign or too new."""


class FormatError(IostallError):
    """Text from the kernel or another tool does not have the expected form."""


class NotMeasurableError(IostallError):
    """The input is valid but holds too little to answer the question."""

    exit_code = 3


class CheckpointError(IostallError):
    """A checkpoint could not be saved, flushed or restored."""

    exit_code = 1


class DamageError(CheckpointError):
    """A checkpoint's bytes differ from those that were saved."""
