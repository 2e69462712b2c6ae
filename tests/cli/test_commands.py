import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks

NAMES = ["à rayures", "縦", "<b>[red]check"]


def run_cli(*arguments, status=0):
    process = subprocess.run(
        [sys.executable, "-m", "keras_scaled", *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


@pytest.fixture(scope="module")
def photos(stripes, tmp_path_factory):
    root, data = tmp_path_factory.mktemp("photos"), np.load(stripes)
    for index, (image, label) in enumerate(zip(data["x_train"], data["y_train"], strict=True)):
        (root / NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray(image).resize((20, 18)).save(root / NAMES[label] / f"{index // 3}.png")
    return root


@pytest.fixture(scope="module")
def run(tiny_recipe, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "first"
    flags = [f"--data={photos}", f"--out={out}", "--set=epochs=8", "--set", "crop=0.9", "--json"]
    process = run_cli("train", tiny_recipe, *flags)
    lines = process.stderr.splitlines()
    if version("tensorflow").startswith("2.19."):  # It logs these whatever its log level.
        lines = [x for x in lines if "absl::InitializeLog" not in x and "MLIR V1" not in x]
    assert [x for x in lines if not x.startswith(("Training", "Classes", "Epoch"))] == []
    assert json.loads(process.stdout)["test_accuracy"] is None
    return out


def test_describe():
    result = json.loads(run_cli("describe", "efficientnet", "--phi=2", "--json").stdout)
    assert (result["macs"], result["params"], result["resolution"]) == (993_561_872, 9_109_994, 260)
    assert "40,551,040" in run_cli("describe", "resnet", "--depth=20", "--shortcut=pad").stdout


def test_describe_scales_to_budget():
    result = json.loads(run_cli("describe", "mobilenet", "--macs=0.15G", "--json").stdout)
    assert 140e6 < result["macs"] <= 150e6
    stages = "--stages=1,32,1,16/2,64,1,16/7,160,1,16/12,384,1,16"
    assert "5,157,512" in run_cli("describe", "anynet", stages).stdout


def test_study_analyzes_results_csv(tmp_path):
    rows = "".join(f"n{n};{n + 10},5;{40 - n}\n" for n in range(9))
    (tmp_path / "errors.csv").write_text(f"Network;Cats;Dogs\n{rows}")
    process = run_cli("study", f"--results={tmp_path}/errors.csv", f"--out={tmp_path}/out")
    assert "The ranking on Cats reverses on Dogs (r = -1.00)." in process.stdout


def test_describe_and_help_do_not_import_tensorflow(python):
    code = """
import sys
from importlib.metadata import version
from keras_scaled.cli.main import COMMANDS, main
for argv in (["--help"], ["describe", "nin"], *([name, "--help"] for name in COMMANDS)):
    assert main(argv) == 0
print("tensorflow" in sys.modules)
"""
    assert python(code).split()[-1] == "False"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "'train'"),
        ("describe efficientnet --phi=50", "phi"),
        ("describe efficientnet --ph=1", "--phi"),
        ("describe vgg", "efficientnet"),
        ("train", "quickstart"),
        ("train finetune", "--data"),
        ("train finetune photos", "--data=photos"),
        ("train quickstart --set=epoch=3", "'epochs'"),
        ("train quickstart --set=epochs", "key=value"),
        ("study study-small a b", "--data=a --data=b"),
        ("study study-small --set=macs=1M,2M", "plain numbers"),
        ("study --results=", "is empty"),
        ("study --results=a.csv --skip_unreadable", "trains nothing"),
        ("predict nowhere a.png", "not a run directory"),
    ],
)
def test_invalid_arguments_print_one_line_error(arguments, message):
    process = run_cli(*arguments.split(), status=1)
    assert (process.stdout, len(process.stderr.splitlines())) == ("", 1)
    assert message in process.stderr


def test_dry_run(tiny_recipe, tmp_path):
    process = run_cli("train", tiny_recipe, "--dry-run", "--json", f"--out={tmp_path / 'run'}")
    plan = json.loads(process.stdout)
    assert (plan["steps"], plan["recipe"]["optimizer"]) == (12, "sgd")
    assert plan["estimated_seconds"] > 12 * plan["seconds_per_step"] > 0
    assert not list(tmp_path.iterdir())


def test_train_on_finished_run_does_not_import_tensorflow(run, python):
    code = """
import sys
from importlib.metadata import version
from keras_scaled.cli.main import main
print(main(sys.argv[1:]), "tensorflow" in sys.modules)
"""
    assert python(code, "train", run / "recipe.toml", f"--out={run}").split()[-2:] == ["0", "False"]


def test_evaluate_excludes_reencoded_training_images(run, photos, tmp_path):
    shutil.copytree(photos, tmp_path / "more")
    for path in list((tmp_path / "more").rglob("*.png")):  # Different bytes, identical pixels.
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    Image.new("RGB", (9, 9)).save(tmp_path / "more" / NAMES[0] / "new.png")
    process = run_cli("evaluate", run / "model.keras", f"--data={tmp_path / 'more'}", "--json")
    assert json.loads(process.stdout)["images"] == 13
    assert "Left out 99 images" in process.stderr


def test_evaluate(run, photos):
    result = json.loads(run_cli("evaluate", run, f"--data={photos}", "--json").stdout)
    assert result["images"] == 12
    assert result["accuracy"] == json.loads((run / "result.json").read_text())["val_accuracy"]
    table = run_cli("evaluate", run, "--split=all").stdout
    assert all(name in table for name in [*NAMES, "111 images"])


def test_predict_matches_savedmodel_and_reports_unreadable_files(run, photos, tmp_path):
    import tensorflow as tf

    (tmp_path / "broken.jpg").write_bytes(b"")
    process = run_cli("predict", run, tmp_path, photos, "--json", status=1)
    assert "broken.jpg" in process.stderr
    rows = json.loads(process.stdout)
    served = tf.saved_model.load(ks.export(run, tmp_path / "serving"))
    files = tf.stack([tf.io.read_file(row["file"]) for row in rows])
    outputs = served.signatures["serving_default"](image_bytes=files)
    assert len(rows) == 111
    assert [row["label"] for row in rows] == [label.decode() for label in outputs["label"].numpy()]
    np.testing.assert_allclose(
        [row["score"] for row in rows], np.max(outputs["scores"], 1), atol=1e-4
    )


def test_explain_writes_one_panel_per_run_without_overwriting(run, photos, tmp_path):
    files = [photos / name / "0.png" for name in NAMES[:2]]
    for name, size in (("wide", (3000, 1)), ("tall", (1, 3000))):
        files.append(tmp_path / f"{name}.png")
        Image.new("RGB", size).save(files[-1])
    out = shutil.copytree(photos, tmp_path / "photos") / "explained"
    process = run_cli("explain", run, run / "model.keras", *files, f"--out={out}", "--json")
    assert {path.stem for path in out.iterdir()} == {"0-2", "0", "wide", "tall"}
    assert [len(row["predictions"]) for row in json.loads(process.stdout)] == [2] * 4
    width, height = Image.open(out / "0.png").size
    assert width > 2.5 * height
    assert ks.load_data(out.parent, 8).class_names == sorted(NAMES)


def test_export_int8_validates_on_run_data(run, tmp_path):
    flags = ["--format=litert", "--int8", f"--out={tmp_path / 'model.tflite'}", "--json"]
    result = json.loads(run_cli("export", run, *flags).stdout)
    val_accuracy = json.loads((run / "result.json").read_text())["val_accuracy"]
    assert result["float_accuracy"] == pytest.approx(val_accuracy)
    assert (tmp_path / "model.tflite").stat().st_size > 0
