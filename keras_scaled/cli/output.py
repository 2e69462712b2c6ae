"""The commands' results, on standard output."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.table import Table

from keras_scaled import messages
from keras_scaled.errors import InputError

_UNLIMITED = 100_000


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without truncating words.

    Cells wrap in a narrow terminal, but not in a pipe.
    """
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(str, row))
    for column in table.columns:
        words = " ".join(map(str, (column.header, *column.cells))).split()
        column.min_width = max(map(cell_len, words), default=0)
    console = messages.create_console(stderr=False)
    min_width, full_width = console.measure(table, options=console.options.update_width(_UNLIMITED))
    console.width = max(min_width, console.width) if console.is_terminal else full_width
    if full_width > console.width:
        # Otherwise rich would plan to shrink the first column, and overflow the line.
        table.columns[0].width = table.columns[0].min_width
    console.print(table, crop=False)


def print_results(
    results: Iterable[Any], as_json: bool, format_line: Callable[[Any], str]
) -> InputError | None:
    """Stream results to stdout and per-file errors to stderr.

    Return an error if any file failed or there were none.
    """
    succeeded = failed = 0
    print("[" * as_json, end="")
    try:
        for result in results:
            if isinstance(result, InputError):
                print(result, file=sys.stderr)
                failed += 1
                continue
            entry = "," * bool(succeeded) + "\n  " + json.dumps(result)
            print(entry if as_json else format_line(result) + "\n", end="")
            succeeded += 1
    finally:
        print("\n]\n" * as_json, end="")
    if failed:
        return InputError(f"{failed} of {succeeded + failed} files could not be read.")
    return None if succeeded else InputError("Found no images there.")
