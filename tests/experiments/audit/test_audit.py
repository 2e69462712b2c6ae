import csv
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.experiments.audit import features
from keras_scaled.experiments.audit.detectors import find_label_errors
from keras_scaled.storage import hash_content
from keras_scaled.tasks.multi_label import MultiLabelTask

UNSAFE_NAME = "=<img src=x>"


@pytest.fixture(autouse=True)
def mock_feature_extractor(monkeypatch):
    """Replace the pretrained network with one that returns the mean of each channel."""
    layers = [keras.layers.GlobalAveragePooling2D()]

    def build(size):
        return keras.Sequential([keras.Input((size, size, 3)), *layers])

    monkeypatch.setattr(features, "build_feature_extractor", build)


@pytest.fixture
def source(tmp_path, scene):
    def save_image(seed, name, tint):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.blend(scene(seed), Image.new("RGB", (120, 90), tint), 0.5).save(path)
        return path

    for number in range(40):
        label, tint = (("red", "red"), (UNSAFE_NAME, "blue"))[number % 2]
        split = "test" if number > 35 else "train"
        last = save_image(number, f"{split}/{label}/{number}.png", tint)
    save_image(50, "train/red/misfiled.png", "blue")
    save_image(51, "train/red/stray.png", (110, 255, 0))
    root = tmp_path / "photos"
    Image.open(last).resize((80, 60)).save(root / f"train/{UNSAFE_NAME}/small.jpg")
    shutil.copy(root / "train/red/0.png", root / "train/red/again.png")
    (root / "train/red/empty.jpg").touch()
    return root


def read_audit_rows(directory):
    with (directory / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_injected_problems_rank_first_of_their_kind(source, tmp_path):
    def hash_source():
        return {x: x.is_file() and hash_content(x) for x in source.rglob("*")}

    before, output = hash_source(), ks.audit(source, tmp_path / "out")
    first = {row["problem"]: row for row in reversed(read_audit_rows(output.path))}
    files = {kind: (row["file"], row["other"]) for kind, row in first.items() if kind != "outlier"}
    assert files == {
        "label": ("train/red/misfiled.png", ""),
        "duplicate": ("train/red/again.png", "train/red/0.png"),
        "leak": (f"train/{UNSAFE_NAME}/small.jpg", f"test/{UNSAFE_NAME}/39.png"),
        "unreadable": ("train/red/empty.jpg", ""),
    }
    assert first["outlier"]["file"] == "train/red/stray.png"
    assert first["label"]["suggested"] == f"'{UNSAFE_NAME}"
    page = (output.path / "report.html").read_text()
    assert "<img src=x>" not in page
    assert page.count("<figure>") == len(read_audit_rows(output.path)) - 1
    assert hash_source() == before
    assert ks.audit(source, output).result == output.result


def test_audit_reports_missing_files_and_group_leaks(source, tmp_path, capsys, undisturbed):
    rows = ["0.png,red,train,p", "1.png,b,train,q", "2.png,red,test,p", "gone.png,b,train,q"]
    (source / "t.csv").write_text("\n".join(["file,label,split,patient", *rows]))
    assert main(["audit", str(source / "t.csv"), f"--out={tmp_path / 'out'}"]) == 0
    assert "1 leak, 1 unreadable file" in capsys.readouterr().out
    assert [(x["file"], x["note"]) for x in read_audit_rows(tmp_path / "out")[-2:]] == [
        ("train/red/0.png", "group p"),
        ("gone.png", "not there (row 5 of t.csv)"),
    ]


def test_audit_rejects_source_or_nonempty_output_directory(source, tmp_path):
    for out, message in ((source / "audit", "lies in the source"), (tmp_path, "holds other files")):
        with pytest.raises(ks.InputError, match=message):
            ks.audit(source, out)


def test_missing_multi_label_class_is_suggested():
    rng = np.random.default_rng(0)
    truth = (rng.random((300, 4)) < 0.4).astype(np.uint8)
    truth[7], inputs = (1, 0, 1, 0), 0.2 * rng.normal(size=(300, 12)).astype(np.float32)
    inputs[:, :4] += 3 * truth
    truth[7, 2] = 0
    problems = find_label_errors(MultiLabelTask(4, [0.5] * 4), inputs, truth)
    assert [(x.image, x.suggested) for x in problems] == [(7, [0, 2])]
