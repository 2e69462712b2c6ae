"""Save and restore the complete training state, in one file."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from keras_scaled.errors import InputError
from keras_scaled.formats import CHECKPOINT
from keras_scaled.storage import write_atomically


@dataclass
class TrainingProgress:
    """Training counters and history. Data order and random state are derived from `step`.

    Attributes:
        history: a row for each epoch.
        probe: with `probe_first`, the row of the linear probe, which counts as epoch 0.
        probe_losses: its loss on each validation image.
    """

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    epoch_totals: list[float] = field(default_factory=lambda: [0.0, 0.0])  # loss and accuracy
    probe: dict[str, float] = field(default_factory=dict)
    probe_losses: list[float] = field(default_factory=list)

    @property
    def rows(self) -> list[dict[str, float]]:
        """The history, after the linear probe's row if there is one."""
        return [self.probe, *self.history] if self.probe else self.history

    @property
    def best(self) -> dict[str, float]:
        """The best epoch's row."""
        return self.history[self.best_epoch - 1] if self.best_epoch else self.probe


@dataclass(frozen=True)
class Checkpoint:
    """The progress, the current variable values (`state`) and the best epoch's weights (`best`)."""

    progress: TrainingProgress
    state: list[np.ndarray]
    best: list[np.ndarray]


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically into the run directory."""
    counts = {"state": len(checkpoint.state), "best": len(checkpoint.best)}
    header = CHECKPOINT.serialize({"progress": vars(checkpoint.progress), **counts})
    with write_atomically(directory / CHECKPOINT.file) as temporary:
        np.savez(temporary, *checkpoint.state, *checkpoint.best, header=header)


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the run directory's checkpoint, or None if it has none."""
    path = directory / CHECKPOINT.file
    if not path.exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as file:
            header = CHECKPOINT.parse(file["header"].item(), path)
            arrays = [file[f"arr_{i}"] for i in range(header["state"] + header["best"])]
    except InputError:
        raise
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}).{CHECKPOINT.recovery_hint}") from None
    count = header["state"]
    return Checkpoint(TrainingProgress(**header["progress"]), arrays[:count], arrays[count:])
