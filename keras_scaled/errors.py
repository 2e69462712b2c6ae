"""The errors that the command line prints without a traceback."""


class InputError(ValueError):
    """An invalid argument, file or setting that the user can correct."""


class TrainingError(RuntimeError):
    """Training cannot continue. The last valid checkpoint is preserved."""


class Diverged(TrainingError):
    """The loss or the weights are no longer finite. Repeating the run gives the same result.

    Args:
        cause: what went wrong, and at which step.
        advice: how to avoid the divergence.
    """

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause = cause

    def __str__(self) -> str:
        return " ".join(self.args)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it saved a checkpoint.

    Args:
        message: the step at which the run stopped.
        signal: that signal's number.
    """

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.signal = signal

    def __str__(self) -> str:
        return self.args[0]
