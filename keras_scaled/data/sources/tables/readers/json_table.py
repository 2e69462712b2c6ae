"""Read JSON and JSON Lines as a header and rows of text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from keras_scaled.data.sources.names import parse_split_name
from keras_scaled.errors import InputError

MAX_JSON_BYTES = 1 << 28
_MAX_COLUMNS = 1000
_FILE_KEY = re.compile(r"\w*(file|image|path|id|name)s?", re.IGNORECASE)
_SHAPES = "a list of objects, one object on each line, or an object that maps files to labels"

Record = dict[str, Any]


def read_json_table(path: Path) -> list[list[str]]:
    """Return the headings, and then a row for each record. A key that recurs keeps its path."""
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise InputError(f"it has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    try:
        records = list(map(_flatten_record, _find_records(_parse_json(path.read_bytes()))))
    except RecursionError:
        raise InputError(f"it is nested too deeply. A table is {_SHAPES}") from None
    headings = list(dict.fromkeys(key for record in records for key in record))
    if len(headings) > _MAX_COLUMNS:
        raise InputError(f"it has {len(headings):,} keys, and the limit is {_MAX_COLUMNS:,}")
    last_keys = Counter(heading.rpartition(".")[2] for heading in headings)
    header = [x if last_keys[key := x.rpartition(".")[2]] > 1 else key for x in headings]
    return [header, *([record.get(key, "") for key in headings] for record in records)]


def _parse_json(content: bytes) -> Any:
    """Parse `content` as JSON, or else as JSON Lines."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text") from None
    records = []
    for number, line in enumerate(content.splitlines(), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise InputError(f"line {number} is not valid JSON") from None
    return records


def _find_records(content: Any) -> list[Record]:
    """Return one object for each row, from the shapes in which programs write a table."""
    if isinstance(content, list):
        if all(isinstance(item, dict) for item in content):
            return content
        rows = (item if isinstance(item, list) else [item] for item in content)
        return [{str(number): cell for number, cell in enumerate(row, 1)} for row in rows]
    if not isinstance(content, dict):
        raise InputError(f"it is not {_SHAPES}")
    lists = {key: value for key, value in content.items() if value and isinstance(value, list)}
    if {"images", "annotations", "categories"} <= lists.keys():
        return _join_coco(content)
    if lists and all(map(parse_split_name, lists)):
        return [row | {"split": key} for key, rows in lists.items() for row in _find_records(rows)]
    tables = [key for key, rows in lists.items() if isinstance(rows[0], dict)]
    if len(tables) == 1:
        return _find_records(lists[tables[0]])
    if tables:
        raise InputError(f"it holds several lists ({', '.join(tables[:5])}), and not {_SHAPES}")
    if content and all(isinstance(value, dict) for value in content.values()):
        if all(index.isdecimal() for index in next(iter(content.values()))):  # as pandas writes
            indices = next(iter(content.values()))
            return [{key: cells.get(index) for key, cells in content.items()} for index in indices]
        return [{"key": key, **record} for key, record in content.items()]
    if len(lists) == len(content) > 1 and any(_FILE_KEY.fullmatch(key) for key in lists):
        return [dict(zip(lists, row, strict=False)) for row in zip_longest(*lists.values())]
    if lists and all("/" in str(items[0]) or "." in str(items[0]) for items in lists.values()):
        return [{"file": file, "label": key} for key, files in lists.items() for file in files]
    return [{"file": key, "label": label} for key, label in content.items()]


def _join_coco(content: Record) -> list[Record]:
    """Return each image's record, with the names of the categories that are annotated in it."""
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        labels = defaultdict(set)
        for annotation in content["annotations"]:
            labels[annotation["image_id"]].add(names[annotation["category_id"]])
        return [image | {"label": sorted(labels[image["id"]])} for image in content["images"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"it looks like COCO, but lacks a key or an id: {error}") from None


def _flatten_record(record: Record) -> dict[str, str]:
    """Return a cell for each path of keys. The values in a list of objects are gathered by key."""
    values = defaultdict(list)
    for path, value in _iterate_leaves(record, ""):
        values[path].append(value)
    cells = {}
    for path, items in values.items():
        if len(items) > 1:
            items = [[item for x in items for item in (x if isinstance(x, list) else [x])]]
        is_text = isinstance(items[0], str | None)
        cells[path] = (items[0] or "") if is_text else json.dumps(items[0], ensure_ascii=False)
    return cells


def _iterate_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for item in value:
            yield from _iterate_leaves(item, path)
    else:
        yield path, value
