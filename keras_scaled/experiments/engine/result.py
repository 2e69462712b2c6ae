"""An experiment's result and its output files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_scaled.experiments.engine.manifest import write_output_files
from keras_scaled.formats import EXPERIMENT_RESULT, REPORT
from keras_scaled.report.experiment_page import Section
from keras_scaled.report.html import render_template
from keras_scaled.report.tables import Table


@dataclass(frozen=True)
class ExperimentResult:
    """The result of an experiment. Path-like: it can be passed in place of its output directory.

    `answer` is the one-paragraph summary, and `result` is the content of `result.json`.
    """

    answer: str
    notes: list[str]
    details: dict[str, Any] = field(repr=False)
    tables: Sequence[Table] = field(repr=False)  # for the terminal
    sections: Callable[[], list[Section]] = field(repr=False)
    files: Mapping[str, str] = field(repr=False)
    recipe: str = field(default="", repr=False)
    directories: Sequence[str] = field(default=(), repr=False)  # written by `Plan.publish`
    path: Path = Path()

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def result(self) -> dict[str, Any]:
        return {
            "format": EXPERIMENT_RESULT.format,
            "answer": self.answer,
            "notes": self.notes,
            **self.details,
        }

    def write(self) -> None:
        """Write `files`, the plots, the HTML report and `result.json` to `path`."""
        sections, title = self.sections(), self.path.absolute().name
        plots = {
            f"plots/{name}.svg": svg for section in sections for name, svg in section.plots.items()
        }
        page = render_template(
            "experiment_page.html", **vars(self) | {"title": title, "sections": sections}
        )
        result = {EXPERIMENT_RESULT.file: EXPERIMENT_RESULT.serialize(self.result)}
        write_output_files(self.path, {**self.files, **plots, REPORT: page, **result})
