"""Read the sheets of an .xlsx workbook as rows of text."""

import io
import re
import zipfile
from functools import reduce
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from keras_scaled.errors import InputError

MAX_UNPACKED_BYTES = 1 << 30

_SMALL_AREA = 1_000_000
_CELL = re.compile(
    rb"<(?:\w+:)?c (?P<attributes>[^>]*?)(?:/>|>(?P<content>.*?)</(?:\w+:)?c>)", re.S
)
_COLUMN = re.compile(rb' r="([A-Z]{1,3})\d')
_ROW = re.compile(rb' r="[A-Z]{1,3}(\d+)"')


def read_workbook(path: Path) -> list[list[list[str]]]:
    """Return the rows of each sheet."""
    import python_calamine

    try:
        book = python_calamine.CalamineWorkbook.from_filelike(_repack_densely(path))
        sheets = (book.get_sheet_by_name(name, load_merged_cells=True) for name in book.sheet_names)
        return list(map(_read_rows, sheets))
    except (zipfile.BadZipFile, ElementTree.ParseError, python_calamine.CalamineError) as error:
        raise InputError(f"it is not an Excel workbook, or has a password ({error})") from None


def _repack_densely(path: Path) -> io.BytesIO:
    """Return the workbook without blank cells that lie far from its tables.

    calamine allocates the rectangle around all cells, so one space in Z1048576 costs a gigabyte.
    """
    with zipfile.ZipFile(path) as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise InputError(f"it has {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}")
        names = archive.namelist()
        sparse = [name for name in names if "sheets/" in name and _is_sparse(archive.read(name))]
        if not sparse:
            return io.BytesIO(path.read_bytes())
        strings = [
            "".join(item.itertext())
            for name in names
            if name.lower().endswith("sharedstrings.xml")
            for item in ElementTree.fromstring(archive.read(name))
        ]
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as repacked:
            for name in names:
                xml = archive.read(name)
                repacked.writestr(name, _drop_blank_cells(xml, strings) if name in sparse else xml)
    return io.BytesIO(buffer.getvalue())


def _drop_blank_cells(xml: bytes, shared_strings: list[str]) -> bytes:
    blank_indices = {b"%d" % index for index, text in enumerate(shared_strings) if not text.strip()}

    def keep_unless_blank(cell: re.Match[bytes]) -> bytes:
        value = re.sub(rb"<[^>]*>", b"", cell["content"] or b"").strip()
        is_blank_string = b't="s"' in cell["attributes"] and value in blank_indices
        return cell[0] if value and not is_blank_string else b""

    xml = _CELL.sub(keep_unless_blank, xml)
    if _is_sparse(xml):
        column, row = _find_extent(xml)
        raise InputError(
            f"a sheet is nearly empty, yet has text as far as column {column} and row {row}. "
            "Delete the cells that lie outside the table"
        )
    return xml


def _find_extent(xml: bytes) -> tuple[str, int]:
    """Return the last column's letters and the last row's number."""
    column = max(set(_COLUMN.findall(xml)), key=lambda name: (len(name), name), default=b"")
    return column.decode(), max(map(int, set(_ROW.findall(xml))), default=0)


def _is_sparse(xml: bytes) -> bool:
    column, row_count = _find_extent(xml)
    column_count = reduce(lambda total, letter: 26 * total + ord(letter) - ord("@"), column, 0)
    return column_count * row_count > max(_SMALL_AREA, len(xml))


def _read_rows(sheet: Any) -> list[list[str]]:
    """Return the rows of `sheet` as text, repeating vertically merged cells in each row."""
    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _format_cell(value: Any) -> str:
    return str(value).removesuffix(".0") if type(value) is float else str(value)
