import csv
import shutil

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.sources.dispatch import open_source
from keras_scaled.data.sources.tables.lists import parse_label_lists
from keras_scaled.data.sources.tables.readers import table_reader

CLASSES = ("0", "1", "10")


def write_csv(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)


def copy_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(image, path)


def write_kaggle(root, images, suffix=".png"):
    for number, (_, _, file) in enumerate(images):
        copy_image(file, root / f"train_images/{number:03}.png")
    copy_image(images[0][2], root / "test_images/000.png")
    rows = [(f"{n:03}{suffix}", label) for n, (_, label, _) in enumerate(images)]
    write_csv(root / "train.csv", [("image_id", "label"), *rows])
    write_csv(root / "sample_submission.csv", [("image_id", "label"), ("000.png", "4")])


def write_roboflow(root, images):
    for split in {split for split, *_ in images}:
        directory, rows = root / split.replace("val", "valid"), []
        for number, (image_split, label, file) in enumerate(images):
            if image_split == split:
                copy_image(file, directory / f"{number}_png.rf.png")
                flags = [f" {int(x == label)}" for x in CLASSES]
                rows.append([f"{number}_png.rf.png", *flags, " 0"])
        header = ["filename", *(f" {x}" for x in CLASSES), " Unlabeled"]
        write_csv(directory / "_classes.csv", [header, *rows])


def write_tiny_imagenet(root, images):
    rows = []
    for number, (split, label, file) in enumerate(images):
        if split == "train":
            copy_image(file, root / f"train/{label}/images/{label}_{number}.JPEG")
            (root / f"train/{label}/{label}_boxes.txt").write_text(
                f"{label}_{number}.JPEG\t0\t0\t9"
            )
        else:
            copy_image(file, root / f"val/images/val_{number}.JPEG")
            rows.append((f"val_{number}.JPEG", label, 0, number, 44, 62))
    copy_image(images[0][2], root / "test/images/test_0.JPEG")
    write_csv(root / "val/val_annotations.txt", rows, delimiter="\t")
    write_csv(
        root / "words.txt", [(label, "a thing, another") for label in CLASSES], delimiter="\t"
    )


def write_excel_csv(root, images):
    lines = ["\ufeffMy photos;;", ";;", "File Name;LABEL;Split"]
    for number, (split, label, file) in reversed(list(enumerate(images))):
        copy_image(file, root / f"Photos/IMG_{number}.png")
        lines += [f"C:\\Users\\me\\photos\\img_{number}.PNG;{label},0;{split.title()}", ";;"]
    (root / "labels.CSV").write_text("\r\n".join(lines), "utf-8")


def write_workbook(root, images):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "none yet"])
    rows = book.create_sheet()
    for row in (["Survey"], [], ["Class", "Photo", "Set"]):
        rows.append(row)
    for number, (split, label, file) in enumerate(images):
        copy_image(file, root / f"{number + 20:04}.png")
        rows.append([int(label), number + 20, split])
    rows.merge_cells("A4:A8")
    book.save(root / "labels.xlsx")


def list_examples(data):
    """Return each split's images with their class names."""
    return {
        name: sorted(
            (image.tobytes(), data.class_names[label])
            for image, label in zip(split.images(range(len(split))), split.labels, strict=True)
        )
        for name, split in data.splits.items()
    }


@pytest.mark.parametrize(
    ("layout", "splits"),
    [
        (write_kaggle, "train"),
        (lambda *args: write_kaggle(*args, suffix=""), "train"),
        (write_roboflow, "train val test"),
        (write_tiny_imagenet, "train val"),
        (write_excel_csv, "train test"),
        (write_workbook, "train test"),
    ],
)
def test_table_layouts_match_class_directories(tmp_path, photos, layout, splits):
    counts = {f"{split}/{label}": 5 for split in splits.split() for label in CLASSES}
    root = photos(tmp_path / "folders", counts)
    images = [(*file.parts[-3:-1], file) for file in sorted(root.rglob("*.png"))]
    layout(tmp_path / "table", images)
    expected, actual = (ks.load_data(tmp_path / name, 6) for name in ("folders", "table"))
    assert (actual.class_names, actual.multi_label) == (expected.class_names, False)
    assert list_examples(actual) == list_examples(expected)


@pytest.fixture
def open_csv(tmp_path):
    """Return a function that opens a table of images/a.png to images/f.png."""
    (tmp_path / "images").mkdir()
    for name in "abcdef":
        (tmp_path / f"images/{name}.png").touch()

    def open_text(text, suffix="", **config):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_source(f"{tmp_path}/t.csv{suffix}", DataConfig(**config))

    return open_text


def list_labels(examples):
    names = np.array(examples.class_names)
    return [names[row > 0].tolist() if row.ndim else names[row] for row in examples.labels]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "file,label\nx.png,cat\na.png,cat\n\ny,dog",
            r"not there \(2\): 'x.png' \(row 2\), 'y' \(row 5",
        ),
        ("x.png,cat\na.png,dog", r"'x.png' \(row 1\)"),
        ("file,label\nother/a.png,cat\nb,dog", r"'other/a.png' \(row 2\)"),
        ("file,label\na,cat\nb,dog\na.png,dog", "'cat' in row 2 of t.csv, and 'dog' in row 4"),
        ("file,label,split\na,cat,train\na,cat,test", "two splits.*\n.*row 2.*row 3"),
        ("file,label,split\na,cat,train\nb,dog,tets", r"'tets' \(row 3\)"),
        ("file,label,class\na,cat,x\nb,dog,x", "'label', 'class'.*t.csv:label=label"),
        ("file,colour,size\na,red,big\nb,red,small", "'colour', 'size'.*:label=colour"),
        ("image,photo,label\na,b,cat\nc,d,dog", "'image', 'photo'.*:file="),
        ("file,kind,blurry,seen\na,p,1,1\nb,q,0,1\nc,p,0,0\nd,q,1,0", "flags.*'kind', 'blurry'"),
        ("file,cat,dog\na,1,0\nb,-1,1", "'cat' must hold 0 or 1, and row 3 has '-1'"),
        ('file,label,note\na,cat,"oh\nb,dog,\nc,dog,"so"', "row 2 has a stray double quote"),
        ("file,label\na,cat,dog", "row 2 has more cells"),
        ("file,cat,dog\n" + "a,1,0\n" * 10 + "b,0,2", "'dog' must hold 0 or 1, and row 12 has '2'"),
        ("file,label\n", "needs rows"),
        ("", "needs rows"),
        ("file,label\na,\nb,", "No row has a label"),
        ("file,label\na,café".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_invalid_table_reports_cause(open_csv, text, cause):
    with pytest.raises(ks.InputError, match=cause):
        open_csv(text)


def test_source_options_select_columns(open_csv):
    text = "file,colour,size,patient,site\na,red,big,1,7\nb,blue,big,2,7\nc,green,small,2.0,8"
    assert list_labels(open_csv(text, ":label=Size:group=site")) == ["big", "big", "small"]
    assert open_csv(text, ":group=patient:label=colour").groups == {"patient": ["1", "2", "2"]}
    assert len(open_csv(text, ":label=colour:classes=2:group=none").class_names) == 2


def test_spellings_are_merged_and_rows_reported(open_csv):
    examples = open_csv("file,label\na,red cat\nb,Red  cat\nc,red cat\nd,red cat \ne,dog\nf,")
    assert list_labels(examples) == ["red cat"] * 4 + ["dog"]
    assert "'Red  cat' (row 3), 'red cat ' (row 5)" in examples.notices[1]
    assert "no label: row 7" in examples.notices[2]


def test_cell_formatting_is_normalized(open_csv):
    examples = open_csv(
        "file,label,group\na,cat,1\nb,cat.,\uff11\nc,\uff43at,1E0\nd,dog,n/a\nTotal,,3"
    )
    assert list_labels(examples) == ["cat", "cat", "cat", "dog"]
    assert examples.groups == {"group": ["1", "1", "1", ""]}


def test_missing_files_may_be_skipped(open_csv):
    examples = open_csv("file,label\na,cat\nx,cat\nb,dog", skip_unreadable=True)
    assert examples.names == ["images/a.png", "images/b.png"]
    assert examples.missing == {"x": "row 3 of t.csv"}


def test_class_name_column_is_preferred_to_id_column(open_csv):
    assert list_labels(open_csv("id,class_id,class_name\na,0,cat\nb,1,dog")) == ["cat", "dog"]


def test_fingerprint_depends_on_splits_and_groups_not_row_order(open_csv):
    rows = ("a,cat,train,1\nb,dog,train,2", "b,dog,train,2\na,cat,train,1")
    rows += ("a,cat,train,1\nb,dog,test,2", "a,cat,train,1\nb,dog,train,1")
    first, *others = (open_csv(f"file,label,split,group\n{x}").fingerprint for x in rows)
    assert [first == other for other in others] == [True, False, False]


def test_table_over_row_limit_raises(open_csv, monkeypatch):
    monkeypatch.setattr(table_reader, "MAX_ROWS", 2)
    with pytest.raises(ks.InputError, match="3 rows, and the limit is 2"):
        open_csv("file,label\na,cat\nb,dog\nc,dog\n")


@pytest.mark.parametrize(
    "text",
    [
        "file,cat,dog,eel\na,1,1,0\nb,0,1,0\nc,1,0,0\nd,0,0,0",
        "file,cat,dog\na,1,1\nb,-1,1\nc,1,-1\nd,-1,-1",
        'file\tlabel\na\t{"choices": ["cat", "dog"]}\nb\tdog\nc\tcat\nd\t[]',
        "file,tags\na,dog;cat\nb,dog\nc,cat\nd,none",
        "file,labels\na,cat dog\nb,dog\nc,cat\nd,none",
        'file,label\na,"cat, dog"\nb,dog\nc,cat\nd,None',
        "file;label\na;['cat', 'dog']\nb;['dog']\nc;[cat]\nd;[]",
    ],
)
def test_multi_label_formats_are_parsed(open_csv, text):
    assert list_labels(open_csv(text)) == [["cat", "dog"], ["dog"], ["cat"], []]


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["dog", "hot dog", "cat"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        [f"{crop}, {state}" for crop in ("apple", "corn", "pea") for state in ("sound", "rot")],
        [f"{color} {car}" for color in ("red", "blue", "grey") for car in ("bus", "van", "car")],
    ],
)
def test_multi_word_name_is_not_split(names):
    assert parse_label_lists(names, None) == ({name: (name,) for name in names}, "")


@given(
    st.sampled_from([";", "|", ", ", " "]), st.lists(st.sets(st.sampled_from("pqrs"), min_size=2))
)
def test_label_lists_round_trip(delimiter, sets):
    lists = [tuple(sorted(x)) for x in (*sets, *"pqrs", "pq")]
    expected = {delimiter.join(x): x for x in lists}
    assert parse_label_lists(set(expected), None)[0] == expected


def test_class_directories_take_groups_from_table(tmp_path, photos):
    files = sorted(photos(tmp_path, {"cat": 6, "dog": 6}).glob("*/*"))
    rows = [(file, int(file.stem) // 3) for file in files]
    write_csv(tmp_path / "patients.csv", [("path", "patient"), *rows])
    write_csv(tmp_path / "out.csv", [("file", "label", "score"), *((x, "cat", 1) for x in files)])
    data = ks.load_data(tmp_path, 6)
    assert data.class_names == ["cat", "dog"]
    val_numbers = sorted(int(name[4]) for name in data.splits["val"].names)
    assert val_numbers in ([0, 0, 1, 1, 2, 2], [3, 3, 4, 4, 5, 5])


def test_file_name_column_is_preferred_to_row_numbers(tmp_path, photos):
    photos(tmp_path, {"img": 4})
    rows = [(n, f"{3 - n}.png", n) for n in range(4)]
    write_csv(tmp_path / "t.csv", [("id", "Foto", "label"), *rows])
    assert list_labels(open_source(tmp_path)) == [*"3210"]


def test_other_tables_add_splits_and_no_classes(tmp_path, photos):
    photos(tmp_path, {"img": 6})
    write_csv(tmp_path / "a.csv", [("file", "label"), *((n, "xy"[n % 2]) for n in range(4))])
    write_csv(tmp_path / "b.csv", [("file", "status"), (4, "todo"), (5, "skip")])
    write_csv(tmp_path / "c.csv", [("file", "is_test"), *((n, int(n == 3)) for n in range(6))])
    examples = open_source(tmp_path)
    assert (list_labels(examples), examples.parts["test"].tolist()) == ([*"xyxy"], [3])


def test_table_with_placeholder_labels_is_excluded(tmp_path, photos):
    photos(tmp_path, {"train_images/x": 2, "train_images/y": 2, "test_images": 3})
    write_csv(tmp_path / "train.csv", [("id", "label"), *((n, x) for n in range(2) for x in "xy")])
    write_csv(tmp_path / "test.csv", [("id", "label"), *((n, 0) for n in range(3))])
    examples = open_source(tmp_path)
    assert (list_labels(examples), list(examples.parts)) == ([*"xxyy"], ["train"])
