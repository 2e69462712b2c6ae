"""Statistics of a column's cells, which indicate its role independently of its heading."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import itemgetter

from keras_scaled.data.sources.tables.cells import FALSE, MINUS, TRUE, normalize_cell
from keras_scaled.data.sources.tables.delimited import Rows

_MAX_NORMALIZED = 5000  # With more distinct cells than this, their spelling decides nothing.
_MIN_ROWS = 8  # In fewer rows, even labels may all differ.
_MAX_RATINGS = 20
_SAMPLE_SIZE = 2000


@dataclass
class ColumnProfile:
    """Statistics of the column at `index` in `rows`, each computed when it is first needed."""

    index: int
    key: str
    rows: Rows

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each normalized value occurs. Empty cells are not counted."""
        counts = Counter(map(itemgetter(self.index), self.rows))
        if len(counts) <= _MAX_NORMALIZED:
            spellings, counts = counts, Counter()
            for cell, count in spellings.items():
                counts[normalize_cell(cell)] += count
        del counts[""]
        return counts

    @cached_property
    def is_numeric(self) -> bool:
        values = islice(self.counts, _MAX_NORMALIZED)
        return all(re.fullmatch(r"[-\d.,]*(e[-+]?\d+)?", value.strip()) for value in values)

    @cached_property
    def true_count(self) -> int:
        return sum(self.counts[value] for value in TRUE)

    @cached_property
    def stray_count(self) -> int:
        """The number of cells that mean neither yes nor no."""
        return self.counts.total() - sum(self.counts[value] for value in TRUE | FALSE | MINUS)

    @property
    def is_binary(self) -> bool:
        """Whether it is a 0/1 column. A few stray cells are reported later, with their rows."""
        tolerance = max(len(self.rows) > 3, len(self.rows) / 10)
        return self.counts.total() > self.stray_count <= tolerance

    @property
    def is_mostly_binary(self) -> bool:
        return self.counts.total() > self.stray_count <= self.counts.total() / 2

    @property
    def is_categorical(self) -> bool:
        """Whether it could hold classes: it is no constant, identifier or measurement."""
        distinct_count, cell_count = len(self.counts), self.counts.total()
        if len(self.rows) < _MIN_ROWS:
            return bool(cell_count)
        has_fractions = self.is_numeric and any(re.search(r"[.,]\d", x) for x in self.counts)
        if has_fractions and distinct_count > _MAX_RATINGS:
            return False
        is_constant = distinct_count < 2 and cell_count in (0, len(self.rows))
        return (
            not is_constant and distinct_count <= (0.75 if self.is_numeric else 0.95) * cell_count
        )


def is_one_hot(columns: list[ColumnProfile]) -> bool:
    """Return whether exactly one of these 0/1 columns is set in each row."""
    sample = columns[0].rows[:: 1 + len(columns[0].rows) // _SAMPLE_SIZE]
    return all(sum(normalize_cell(row[x.index]) in TRUE for x in columns) == 1 for row in sample)
