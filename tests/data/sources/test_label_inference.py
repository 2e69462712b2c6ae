"""Labels and images are inferred only where the content confirms them. The rest is refused."""

import json
import tracemalloc

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.data.sources.dispatch import open_source

COUNT = 16
FILES = [f"images/{index}.png" for index in range(COUNT)]
LABELS = [("liver", "lung")[index % 2] for index in range(COUNT)]
EXPECTED = dict(zip(FILES, LABELS, strict=True))


@pytest.fixture
def write_columns(write_images, write_table):
    """Write FILES, and a table with a function of the row index for each heading."""

    def write(**columns):
        write_images(FILES)
        rows = [[FILES[i], *(cell(i) for cell in columns.values())] for i in range(COUNT)]
        return write_table("labels.csv", ",".join(["file", *columns]), rows)

    return write


def get_bit(bit):
    return lambda index: index >> bit & 1


@pytest.mark.parametrize(
    "others",
    [
        {"x": lambda i: 224 * (i % 4), "y": lambda i: 224 * (i // 4)},
        {"y": lambda i: 3.7 * i, "seconds": lambda i: i / 3},
        {"annotation_id": lambda i: i + 500, "annotator": get_bit(2), "project": lambda _: "a"},
        {"url": lambda i: f"page-{i}", "width": lambda i: 640 + i % 3},
    ],
)
def test_coordinates_and_identifiers_are_not_labels(
    write_columns, load, get_labels, caplog, others
):
    assert get_labels(load(write_columns(**others, organ=LABELS.__getitem__))) == EXPECTED
    assert "files from 'file'; labels from 'organ'. Unused columns: " in caplog.text
    assert all(f"'{heading}'" in caplog.text for heading in others)


@pytest.mark.parametrize("name", ["person", "picture", "train", "video", "x", "date", "name"])
def test_flag_column_is_a_class_under_any_heading(write_columns, load, get_labels, name):
    data = load(write_columns(**{"car": get_bit(0), name: get_bit(1), "bike": get_bit(2)}))
    assert data.class_names == sorted(["bike", "car", name])
    assert get_labels(data)["images/6.png"] == sorted(["bike", name])


@pytest.mark.parametrize("name", ["target", "label", "tag", "test"])
def test_one_hot_columns_include_one_with_a_label_heading(write_columns, load, get_labels, name):
    names = ["arrow", "bow", name]
    flags = {x: lambda i, x=x: int(names[i % 3] == x) for x in names}
    assert get_labels(load(write_columns(**flags))) == {
        x: names[i % 3] for i, x in enumerate(FILES)
    }


def test_target_among_overlapping_flags_is_refused(write_columns, load_with_advice):
    table = write_columns(bow=get_bit(0), arrow=get_bit(1), target=get_bit(2))
    assert load_with_advice(table, "several columns").class_names == ["arrow", "bow", "target"]


@pytest.mark.parametrize("heading", ["label", "target"])
def test_binary_label_beside_binary_properties_stays_the_label(write_columns, load, heading):
    table = write_columns(**{heading: get_bit(0)}, is_blurry=get_bit(1), has_flash=get_bit(2))
    assert load(table).class_names == ["0", "1"]


def test_flag_column_with_stray_cells_is_reported(write_columns, load_with_advice, load):
    table = write_columns(cat=get_bit(0), dog=get_bit(1), eel=lambda i: "01?"[i % 3])
    with pytest.raises(ks.InputError, match=r"'eel' must hold 0 or 1, and row 4 has '\?'"):
        load(table)
    assert load_with_advice(table, "0 or 1").class_names == ["cat", "dog"]


def test_headerless_flags_are_classes(write_images, write_table, load, load_with_advice):
    write_images(FILES)
    rows = [(file, i & 1, i >> 1 & 1, i >> 2 & 1) for i, file in enumerate(FILES)]
    assert load(write_table("list.txt", "", rows, " ")).class_names == ["2", "3", "4"]
    two_columns = write_table("list.txt", "", [row[:3] for row in rows], " ")
    assert load_with_advice(two_columns, "several columns").class_names == ["2", "3"]


@pytest.mark.parametrize("classes", [("plus", "sum"), ("mean", "count"), ("+", "-"), ("Fe", "Na")])
def test_label_resembling_total_or_missing_value_is_kept(
    write_images, write_table, load, get_labels, classes
):
    write_images(FILES)
    expected = {file: classes[index % 2] for index, file in enumerate(FILES)}
    rows = [(label, file) for file, label in expected.items()]
    assert get_labels(load(write_table("t.csv", "label,file", rows))) == expected
    assert get_labels(load(write_table("t.csv", "label,file", [*rows, ("Total", "")]))) == expected


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (" ", ["A320", "Boeing 707", "Boeing 737"], ["A320", "Boeing 707", "Boeing 737"]),
        (",", ["rose", "tulip", "rose,tulip"], [["rose"], ["tulip"], ["rose", "tulip"]]),
    ],
)
def test_ragged_rows_keep_their_whole_label(
    write_images, write_table, load, get_labels, delimiter, cells, expected
):
    write_images(FILES)
    table = write_table("list.txt", "", [(x, cells[i % 3]) for i, x in enumerate(FILES)], delimiter)
    assert get_labels(load(table)) == {x: expected[i % 3] for i, x in enumerate(FILES)}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("16\n5_legs tail wings ", ["5_legs", "tail", "wings"]),
        ("#Image A B C\n#Made in 2012", ["2", "3", "4"]),
    ],
)
def test_list_may_start_with_a_count_or_comments(write_images, write_table, load, header, expected):
    write_images(FILES)
    rows = [(x, *(2 * (i >> bit & 1) - 1 for bit in range(3))) for i, x in enumerate(FILES)]
    assert load(write_table("list.txt", header, rows, " ")).class_names == expected


def test_dash_among_words_is_refused_until_the_cell_is_emptied(write_columns, load):
    with pytest.raises(ks.InputError, match=r"'-' in row 17 of labels\.csv"):
        load(write_columns(label=[*LABELS[:-1], "-"].__getitem__))
    assert load(write_columns(label=[*LABELS[:-1], ""].__getitem__)).class_names == LABELS[:2]


@pytest.mark.parametrize("heading", ["label", "price", "y"])
@pytest.mark.parametrize("step", [0.37, 11])
def test_continuous_labels_are_refused_as_regression(write_columns, load, heading, step):
    with pytest.raises(ks.InputError, match="regression is not supported"):
        load(write_columns(**{heading: lambda i: round(step * i, 2)}))


@pytest.mark.parametrize(
    ("photos", "other", "table"),
    [
        ("images", "masks", "images/labels.csv"),
        ("train_images", "masks", "labels.csv"),
        ("train_images", "test_images", "train.csv"),
        ("images", "thumbnails", "images/labels.csv"),
    ],
)
def test_same_name_never_replaces_missing_image(write_images, write_table, photos, other, table):
    root = write_images(f"{top}/{index}.png" for top in (photos, other) for index in range(COUNT))
    write_table(table, "file,label", [(f"{i}.png", kind) for i, kind in enumerate(LABELS)])
    (root / photos / "5.png").unlink()
    with pytest.raises(ks.InputError, match=r"not there \(1\): '5.png'"):
        open_source(root)


@pytest.mark.parametrize("table", ["annotations/list.txt", "ImageSets/Main/list.txt", ""])
def test_photos_are_found_beside_the_table_directory(write_images, write_table, load, table):
    photos = [f"JPEGImages/pet_{index}.jpg" for index in range(COUNT)]
    root = write_images([*photos, *(f"annotations/trimaps/pet_{i}.png" for i in range(COUNT))])
    rows = [(f"pet_{index}", kind) for index, kind in enumerate(LABELS)]
    write_table(table or "annotations/list.txt", "", rows, " ")
    splits = load(root / table).splits
    assert sorted(splits["train"].names + splits["val"].names) == sorted(photos)


@pytest.mark.parametrize("mask", ["{}/masks/{}.png", "{}/images/{}_mask.png"])
def test_masks_in_class_directories_are_excluded(write_images, load, get_labels, mask):
    expected = {f"{kind}/images/{index}.png": kind for index, kind in enumerate(LABELS)}
    root = write_images([*expected, *(mask.format(kind, i) for i, kind in enumerate(LABELS))])
    assert get_labels(load(root)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["crack", "rust", "no_label"], ["crack", "rust"]),
        (["crack", "rust", "Unlabelled images"], ["crack", "rust"]),
        (["labeled/crack", "labeled/rust", "unsorted"], ["crack", "rust"]),
        (["no_label", "torn_label"], ["no_label", "torn_label"]),
        (["face", "mask", "unknown"], ["face", "mask", "unknown"]),
        (["images/crack", "images/rust", "masks/crack", "masks/rust"], ["crack", "rust"]),
        (["archive/train/crack", "archive/train/rust", "archive/test/rust"], ["crack", "rust"]),
        (["JPEGImages/a", "JPEGImages/b", "SegmentationClass/a"], ["a", "b"]),
        (["control", "test"], ["control", "test"]),
    ],
)
def test_non_class_directories_are_excluded(write_images, load, names, expected):
    root = write_images(f"{name}/{index}.png" for name in names for index in range(3))
    assert load(root).class_names == expected


@pytest.mark.parametrize(
    ("path", "unlabeled", "cause"),
    [
        ("train/{kind}.{index}.jpg", "test1/{}.jpg", "may hold a split"),
        ("{kind}_{index}.jpg", "", "not in class directories"),
        ("images/{index}-{kind}.jpg", "", "only one class"),
        ("batch{batch}/{kind}{index}.jpg", "", "same words in their names"),
        ("organs/{kind}/{index}.jpg", "", "only one class"),
        ("site{batch}/{kind}/{index}.jpg", "", "each hold"),
    ],
)
def test_advised_label_pattern_gives_the_labels(
    write_images, load_with_advice, get_labels, path, unlabeled, cause
):
    expected = {path.format(kind=x, index=i, batch=i // 8): x for i, x in enumerate(LABELS)}
    root = write_images([*expected, *(unlabeled.format(i) for i in range(4) if unlabeled)])
    assert get_labels(load_with_advice(root, cause)) == expected


def test_label_pattern_keeps_splits_and_may_hold_colons(write_images, load):
    names = [f"{top}/x{i}_{kind}.png" for top in ("train", "test") for i, kind in enumerate(LABELS)]
    data = load(rf"{write_images(names)}:label_pattern=(?:\d)_([a-z]+):classes=2")
    assert (data.class_names, len(data.splits["test"])) == (LABELS[:2], COUNT)


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (":label_pattern=(", "not a regular expression"),
        (":label_pattern=png", "no capture group"),
        (":group_pattern=(zebra)", "matches none"),
        (":label_patern=(a)", "nearest is :label_pattern="),
    ],
)
def test_invalid_pattern_raises(write_columns, load, suffix, cause):
    with pytest.raises(ks.InputError, match=cause):
        load(f"{write_columns(label=LABELS.__getitem__)}{suffix}")


@pytest.mark.parametrize("cell", ["{}/", "release-1/{}", "bare"])
def test_table_labels_directories(write_images, write_table, load, get_labels, cell):
    studies = {f"{('arm', 'leg')[i // 8]}/s{i}": kind for i, kind in enumerate(LABELS)}
    expected = {f"{x}/{view}.png": kind for x, kind in studies.items() for view in "ab"}
    root = write_images(expected)
    rows = [(x[4:] if cell == "bare" else cell.format(x), kind) for x, kind in studies.items()]
    data = load(write_table("studies.csv", "", rows))
    assert get_labels(data) == expected
    assert len({name[:-6] for name in data.splits["val"].names}) * 2 == len(data.splits["val"])
    with pytest.raises(ks.InputError, match=r"studies\.csv.*give it as the source"):
        load(root)


def test_table_that_corrects_a_few_directories_is_refused(
    write_images, write_table, load, load_with_advice, get_labels
):
    by_directory = {f"{kind}/{index}.png": kind for index, kind in enumerate(LABELS)}
    corrected = by_directory | {"liver/0.png": "lung"}
    table = write_table("labels.csv", "file,label", corrected.items())
    root = write_images(by_directory)
    assert get_labels(load_with_advice(root, r"'liver/0.png' \(row 2\)")) == by_directory
    assert get_labels(load(table)) == corrected


RECORDS = [{"file_name": file, "label": label} for file, label in EXPECTED.items()]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=1),
        "\ufeff" + "\r\n".join(map(json.dumps, RECORDS)),
        json.dumps(EXPECTED),
        json.dumps(list(EXPECTED.items())),
        json.dumps({"version": 1, "annotations": RECORDS}),
        json.dumps({"train": RECORDS[:12], "val": RECORDS[12:]}),
        json.dumps({x: {"label": label, "note": None} for x, label in EXPECTED.items()}),
        json.dumps({"file": dict(enumerate(FILES)), "label": dict(enumerate(LABELS))}),
        json.dumps({"file": FILES, "label": LABELS}),
        json.dumps({"liver": FILES[::2], "lung": FILES[1::2]}),
        json.dumps([{"data": {"image": x}, "tags": [label]} for x, label in EXPECTED.items()]),
        json.dumps(
            [
                {
                    "id": i,
                    "data": {"image": f"/srv/media/{x[7:]}"},
                    "annotations": [{"id": i, "result": [{"value": {"choices": [LABELS[i]]}}]}],
                }
                for i, x in enumerate(FILES)
            ]
        ),
        json.dumps(
            {
                "images": [{"id": i + 90, "file_name": x} for i, x in enumerate(FILES)],
                "annotations": [{"image_id": i + 90, "category_id": i % 2} for i in range(COUNT)],
                "categories": [{"id": i, "name": LABELS[i]} for i in range(2)],
            }
        ),
    ],
    ids=range(13),
)
def test_json_layouts_load_as_tables(write_images, load, get_labels, text):
    (path := write_images(FILES) / "labels.json").write_text(text)
    assert get_labels(load(path)) == get_labels(load(path.parent)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"file": "a"}\n{"file": }', "line 2 is not valid JSON"),
        ('{"images": [{"id": 1}], "annotations": [{"id": 1}]}', "several lists"),
        ("7", "a list of objects"),
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    ],
    ids=range(4),
)
def test_non_tabular_json_raises(write_images, load, text, cause):
    (path := write_images(FILES) / "labels.json").write_text(text)
    with pytest.raises(ks.InputError, match=cause):
        load(path)


def test_label_beside_a_full_path_overrides_its_directory(write_images, load, get_labels):
    expected = {f"{('east', 'west')[i // 8]}/{i}.png": kind for i, kind in enumerate(LABELS)}
    lines = (json.dumps({"file_name": file, "label": kind}) for file, kind in expected.items())
    (write_images(expected) / "metadata.jsonl").write_text("\n".join(lines))
    assert get_labels(load(write_images([]))) == expected


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576"])
def test_blank_cell_far_from_a_workbook_table_costs_no_memory(write_images, cell):
    book, path = openpyxl.Workbook(), write_images(FILES) / "labels.xlsx"
    for row in [("file", "label"), *EXPECTED.items()]:
        book.active.append(row)
    book.active[cell] = " "
    book.save(path)
    tracemalloc.start()
    names = open_source(path).names
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(names) == sorted(FILES)
    assert peak_bytes < 20e6
    book.active[cell] = "note"
    book.save(path)
    with pytest.raises(ks.InputError, match="row 1048576"):
        open_source(path)


@settings(max_examples=30)
@given(st.permutations(range(6)), st.integers(0, 99))
def test_roles_do_not_depend_on_column_order(tmp_path_factory, order, seed):
    root, rng = tmp_path_factory.mktemp("columns"), np.random.default_rng(seed)
    splits = rng.permutation(["test"] * 4 + [""] * 12)
    columns = [
        ["photo", *(f"{index:02}.png" for index in range(COUNT))],
        ["organ", *LABELS],
        ["set", *splits],
        ["Patient Code", *rng.integers(0, 6, COUNT)],
        ["row_id", *rng.permutation(COUNT) + 100],
        ["exposure", *rng.random(COUNT)],
    ]
    for name in columns[0][1:]:
        (root / name).touch()
    rows = zip(*(columns[index] for index in order), strict=True)
    (root / "t.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    examples = open_source(root / "t.csv")
    indices = np.array([int(name[:2]) for name in examples.names])
    assert examples.labels.tolist() == (indices % 2).tolist()
    assert set(splits[indices[examples.parts["test"]]]) == {"test"}
    assert list(examples.groups) == ["Patient Code"]
