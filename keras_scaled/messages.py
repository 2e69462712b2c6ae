"""Console output: progress bars, warnings and formatting helpers."""

import difflib
import logging
from collections.abc import Collection, Iterable
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress

package_logger = logging.getLogger(__package__)
warn = package_logger.warning


def create_console(stderr: bool = True) -> Console:
    """Return a console that prints text verbatim, without markup or highlighting."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_status(message: str) -> None:
    create_console().print(message, soft_wrap=True)


def create_progress_bar(enabled: bool = True) -> Progress:
    """Return a transient progress bar that is displayed only on a terminal."""
    terminal = create_console()
    terminal.quiet = not (enabled and terminal.is_terminal)  # Older rich ends a hidden bar's line.
    return Progress(console=terminal, transient=True, disable=terminal.quiet)


def format_name_list(names: Iterable[str], limit: int = 5) -> str:
    """Return the first `limit` names, quoted, followed by the number of remaining names."""
    quoted = [f"'{name}'" for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more


def find_closest_match(word: str, choices: Collection[str]) -> str:
    """Return the element of `choices` that is most similar to a mistyped `word`."""
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def format_percent(fraction: float | None, missing: str = "n/a") -> str:
    return missing if fraction is None else f"{fraction:.1%}"


def format_millions(count: float) -> str:
    return f"{count / 1e6:,.{0 if count >= 1e8 else 1 if count >= 1e7 else 2}f} M"


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def suggest_unlabeled_images(used_count: int) -> str:
    """Return the advice for a student that trails its teacher."""
    if used_count:
        return "More unlabeled photos would help."
    return "Unlabeled photos would help: pass --unlabeled=DIRECTORY."
