"""Build an audit's result: `audit.csv` and the HTML report."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from keras_scaled.data.records import CachedSplit
from keras_scaled.experiments.audit.detectors import Problem
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.formats import LABEL_SEPARATOR
from keras_scaled.report.experiment_page import Figure, Section
from keras_scaled.report.html import encode_thumbnail_uri
from keras_scaled.report.tables import Table, to_csv
from keras_scaled.tasks.base import Task

AUDIT_CSV = "audit.csv"
SPLITS = ("train", "val", "test")
COLUMNS = ("file", "problem", "other", "suggested", "score", "label", "split", "note")
MAX_SHOWN = 60
_KINDS = {
    "label": ("doubtful label", "A classifier that never saw these labels suggests others."),
    "duplicate": ("duplicate", "Copies, or shots of one scene. Training keeps them on one side."),
    "leak": ("leak", "Each has a copy, or its group, in a later split. Training leaves it out."),
    "outlier": ("outlier", "These are unlike the rest. Each stands beside its nearest image."),
    "unreadable": ("unreadable file", "Training stops at these, unless skip_unreadable is on."),
}


class AuditData(NamedTuple):
    """The audited images and the problems detected in them."""

    images: CachedSplit
    splits: np.ndarray  # for each image, an index into `SPLITS`
    task: Task
    class_names: list[str]
    problems: list[Problem]
    unreadable: dict[str, str]  # the reason, by name
    notices: list[str]

    def format_label(self, index: int) -> str:
        return self.join_class_names(self.task.get_class_indices(self.images.labels[index]))

    def join_class_names(self, classes: Any) -> str:
        return LABEL_SEPARATOR.join(self.class_names[index] for index in classes)


def create_audit_result(data: AuditData) -> ExperimentResult:
    """Return the result of an audit, with its problems sorted by kind, then by score."""
    problems = sorted(data.problems, key=lambda x: (list(_KINDS).index(x.kind), -x.score))
    rows = [_create_row(data, problem) for problem in problems]
    blank = dict.fromkeys(COLUMNS, "")
    for name, reason in data.unreadable.items():
        rows.append(blank | {"file": name, "problem": "unreadable", "score": 1.0, "note": reason})
    counts = Counter(row["problem"] for row in rows)
    phrases = [f"{n:,} {_KINDS[kind][0]}{'s' * (n > 1)}" for kind, n in counts.items()]
    total = len(data.images) + len(data.unreadable)
    notes = data.notices.copy()
    if 4 * counts["label"] > total:
        notes.append(
            "Over a quarter of the labels were flagged, which usually means that the classes are "
            "hard to tell apart or have too few images. Review only the top-ranked ones."
        )
    return ExperimentResult(
        answer=f"Among {total:,} images, found {', '.join(phrases) or 'nothing wrong'}.",
        notes=notes,
        details={"images": total, "problems": {kind: counts[kind] for kind in _KINDS}},
        tables=[],
        sections=lambda: [_create_section(data, problems, kind, n) for kind, n in counts.items()],
        files={AUDIT_CSV: to_csv(rows, COLUMNS)},
    )


def _create_row(data: AuditData, problem: Problem) -> dict[str, Any]:
    """Return the row of `problem` in `audit.csv`."""
    names, i = data.images.names, problem.image
    other = "" if problem.other is None else names[problem.other]
    cells = names[i], problem.kind, other, data.join_class_names(problem.suggested or ())
    rest = round(problem.score, 4), data.format_label(i), SPLITS[data.splits[i]], problem.note
    return dict(zip(COLUMNS, cells + rest, strict=True))


def _create_section(data: AuditData, problems: list[Problem], kind: str, count: int) -> Section:
    """Return the report section that shows the first of the `count` problems of `kind`."""
    noun, text = _KINDS[kind]
    title = f"{noun.capitalize()}s"
    if count > MAX_SHOWN:
        text += f" The first {MAX_SHOWN} of {count:,} are shown, and {AUDIT_CSV} has all."
    if kind == "unreadable":
        table = Table(("file", "cause"), list(data.unreadable.items())[:MAX_SHOWN])
        return Section(title, text, table=table)
    matching = [problem for problem in problems if problem.kind == kind][:MAX_SHOWN]
    return Section(title, text, figures=[_create_figure(data, problem) for problem in matching])


def _create_figure(data: AuditData, problem: Problem) -> Figure:
    """Return the thumbnails and caption of `problem`."""
    indices = [i for i in (problem.image, problem.other) if i is not None]
    caption = problem.note.capitalize()
    if problem.suggested is not None:
        label = data.format_label(problem.image) or "nothing"
        suggested = data.join_class_names(problem.suggested) or "nothing"
        caption = f"Labelled {label}; suggested {suggested}"
    names = data.images.names
    lines = [f"{names[i]} ({data.format_label(i)}, {SPLITS[data.splits[i]]})" for i in indices]
    return Figure(list(map(encode_thumbnail_uri, data.images.images(indices))), caption, lines)
