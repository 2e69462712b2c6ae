"""The entry point: select a command, parse its flags, and report errors in one line."""

import logging
import os
import sys
from collections.abc import Sequence

from absl import flags

import keras_scaled
from keras_scaled.cli import describe, evaluate, experiments, runs, train
from keras_scaled.errors import InputError, Interrupted, TrainingError
from keras_scaled.messages import find_closest_match, package_logger
from keras_scaled.process import suppress_tensorflow_logs

COMMANDS = {
    "describe": describe.DESCRIBE,
    "audit": experiments.AUDIT,
    "pick": experiments.PICK,
    "train": train.TRAIN,
    "evaluate": evaluate.EVALUATE,
    "predict": runs.PREDICT,
    "explain": runs.EXPLAIN,
    "export": runs.EXPORT,
    "serve": runs.SERVE,
    "search": experiments.SEARCH,
    "compare": experiments.COMPARE,
    "study": experiments.STUDY,
}
_COMMON_FLAGS = {
    "json": ("bool", "Print the result as JSON, and nothing else."),
    "verbose": ("bool", "Show TensorFlow's own messages."),
}
_HELP_FLAGS = {"-h", "--help", "-help", "--helpfull", "--helpshort"}


def run() -> None:
    """Run the console script, and exit with its status."""
    # A file name or a class may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main(sys.argv[1:]))


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv`, and return the exit status."""
    try:
        _dispatch_command(list(argv))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, TrainingError, OSError, flags.Error) as error:
        print(f"keras-scaled: {error}", file=sys.stderr)
        return 1
    except Interrupted as interrupt:
        print(interrupt, file=sys.stderr)
        return 128 + interrupt.signal
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch_command(argv: list[str]) -> None:
    """Parse `argv`, then print help or call the command's handler."""
    if argv == ["--version"]:
        print(keras_scaled.__version__)
        return
    name = next((arg for arg in argv if not arg.startswith("-")), "help")
    if name == "help":
        print("Usage: keras-scaled COMMAND [--help]\n")
        print("\n".join(f"  {arg:10}{command.summary}" for arg, command in COMMANDS.items()))
        return
    if name not in COMMANDS:
        raise InputError(
            f"Unknown command '{name}'. The nearest is '{find_closest_match(name, COMMANDS)}'."
        )
    argv.remove(name)
    command, values = COMMANDS[name], flags.FlagValues()
    for flag, (flag_type, text) in (definitions := {**command.flags, **_COMMON_FLAGS}).items():
        getattr(flags, f"DEFINE_{flag_type}")(flag, None, text, flag_values=values)
    if _HELP_FLAGS & set(argv):
        print(f"Usage: keras-scaled {name} {command.usage}\n\n{command.summary}\n")
        print("\n".join(f"  --{flag:17}{text}" for flag, (_, text) in definitions.items()))
        return
    try:
        arguments = values([name, *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        match = find_closest_match(error.flagname, list(values))
        raise InputError(f"{name} has no --{error.flagname}. The nearest is --{match}.") from None
    if values.verbose:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    package_logger.handlers, package_logger.propagate = [logging.StreamHandler()], False
    keras_scaled.tune_process()
    suppress_tensorflow_logs()
    command.run(values, arguments)
