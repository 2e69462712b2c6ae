"""Write the output of `predict --csv`, without overwriting a user's edits."""

from pathlib import Path
from typing import Any, Self

from keras_scaled.errors import InputError
from keras_scaled.messages import warn
from keras_scaled.report.tables import to_csv
from keras_scaled.storage import find_unused_path, hash_content, write_text

_COLUMNS = ("file", "label", "score", "sure")


class PredictionCsvWriter:
    """A context manager that collects predictions, and writes them unless an exception occurs.

    A hidden file beside the output holds its digest, which shows whether it was edited since.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, list[dict[str, Any]]()
        if (path.exists() and not path.is_file()) or not path.parent.is_dir():
            raise InputError(
                f"--csv must name an ordinary file in a directory that exists, not '{path}'."
            )
        self._digest_path = path.with_name(f".{path.name}.sha256")
        if self._has_foreign_content():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                header = file.readline(10_000).strip()
            extra = (x.rstrip("0123456789") for x in header.split(",")[len(_COLUMNS) :])
            if not (header.startswith(",".join(_COLUMNS)) and {*extra} <= {*_COLUMNS}):
                raise InputError(f"{path} is not from an earlier predict: give another name.")
            if self._digest_path.exists():
                raise InputError(f"{path} was edited after predict wrote it: give another name.")

    def _has_foreign_content(self) -> bool:
        """Return whether the file has content other than what `predict` last wrote there."""
        if not self._path.exists() or not self._path.stat().st_size:
            return False
        recorded = self._digest_path.read_bytes() if self._digest_path.exists() else None
        return recorded != hash_content(self._path).encode()

    def add_record(self, record: Any) -> Any:
        """Append a row for `record` unless it is an error, and return `record` unchanged."""
        if not isinstance(record, InputError):
            row = {key: record[key] for key in _COLUMNS}
            for rank, ranked in enumerate(record["top"][1:], 2):
                row |= {f"{key}{rank}": value for key, value in ranked.items()}
            self._rows.append(row)
        return record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            return
        # The file has no recorded digest, or was edited while the images were being labeled.
        if self._has_foreign_content():
            backup = find_unused_path(
                self._path.parent, f"{self._path.stem}-backup", self._path.suffix
            )
            self._path.rename(backup)
            warn(f"{self._path} may have been edited, so its content was moved to {backup}.")
        write_text(self._path, to_csv(self._rows, () if self._rows else _COLUMNS))
        write_text(self._digest_path, hash_content(self._path))
