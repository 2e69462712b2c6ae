"""Prediction, evaluation and export of a finished run, from Python and the command line."""

import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import ExifTags, Image

import keras_scaled as ks
from keras_scaled.cli.csv_output import PredictionCsvWriter
from keras_scaled.cli.main import main
from keras_scaled.exporters.litert_runtime import LiteRTRuntime
from keras_scaled.models.attachment import attach_metadata, get_attached_metadata
from keras_scaled.runs import litert_cache
from keras_scaled.runs.metadata import read_run_metadata
from keras_scaled.runs.run import read_run

BLANK = np.full((1, 16, 16, 3), 255, np.uint8)


def get_scores(records):
    ranked = (sorted(record["top"], key=lambda x: x["label"]) for record in records)
    return [[x["score"] for x in top] for top in ranked]


def test_predict_matches_keras_for_all_input_types(run, images, files):
    expected = ks.load(run)(images.astype("float32")).numpy()[:, np.argsort(run.class_names)]
    tagged, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(images[0])).save(tagged, "PNG", exif=exif)
    forms = [files, files[0].parent]
    forms += [images, images / 255, images.transpose(0, 3, 1, 2), list(images)]
    forms += [tf.constant(images), map(Image.open, files), [x.read_bytes() for x in files]]
    for inputs in forms:
        np.testing.assert_allclose(get_scores(ks.predict(run, inputs, top=9)), expected, atol=1e-5)
    for single in (str(files[0]), images[0], Image.open(tagged)):
        np.testing.assert_allclose(get_scores(ks.predict(run, single, 3)), expected[:1], atol=1e-5)
    records = ks.predict(run, [files[1], images[0]])
    assert [record["file"] for record in records] == [str(files[1]), None]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("nowhere.jpg", "no file"),
        (b"text", "Cannot read image 0"),
        ("", "no images"),
        (3, "paths"),
        (np.ones((3, 9, 9)), "gray"),
    ],
)
def test_predict_rejects_invalid_inputs(run, inputs, message):
    with pytest.raises(ks.InputError, match=message):
        ks.predict(run, inputs)


def test_transparent_image_embeds_equally_for_all_input_types(run, images, tmp_path):
    image = Image.fromarray(images[0]).convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize((16, 16)))
    image.save(path := tmp_path / "a.png")
    first, *others = ks.embed(run, [path, image, io.BytesIO(path.read_bytes())])
    np.testing.assert_allclose(others, [first] * 2, atol=1e-5)


def test_embeddings_are_classifier_inputs(run, images):
    model, features = ks.load(run), ks.embed(run, images)
    head = model.get_layer("predictions")
    np.testing.assert_allclose(head(features), model(images.astype("float32")), atol=1e-5)
    assert ks.embed(run, []).shape == (0, features.shape[1])


def test_model_is_cached_until_file_changes(run, images, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "cache"))
    copy, loads = shutil.copytree(run, tmp_path / "copy"), []
    monkeypatch.setattr(
        "keras_scaled.runs.predict.load_litert_model",
        lambda x: loads.append(x) or litert_cache.load_litert_model(x),
    )
    assert ks.predict(copy, images) == ks.predict(copy / "model.keras", images)
    assert len(loads) == 1
    model = ks.load(copy)
    model.get_layer("predictions").bias.assign([0, 0, 99])
    model.save(copy / "model.keras")
    records = ks.predict(copy, images)
    assert {(x["label"], x["sure"]) for x in records} == {(run.class_names[2], None)}


@pytest.fixture
def run_copy(run, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_SCALED_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(run, tmp_path / "copy")


def test_replaced_model_provides_class_names(run, run_copy, images, stripes, tmp_path):
    model = ks.load(run)
    names = ["x", "y", "z"]
    metadata = replace(read_run_metadata(run), class_names=names)
    attach_metadata(model, metadata.json_text).save(run_copy / "model.keras")
    expected = [names[index] for index in model(images.astype("float32")).numpy().argmax(1)]
    assert [record["label"] for record in ks.predict(run_copy, images)] == expected
    assert json.loads(get_attached_metadata(ks.load(run_copy)))["class_names"] == names
    with pytest.raises(ks.InputError, match="across"):
        ks.evaluate(run_copy, stripes)


def test_replaced_model_without_matching_names_is_refused(run_copy, images, tmp_path):
    model = ks.NiN(unit="linear", scaling=ks.Scaling(1, 0.04), input_shape=(16, 16, 3), classes=2)
    model.save(run_copy / "model.keras")
    with pytest.raises(ks.InputError, match=r"\(2,\).*\(3,\).*move this one out"):
        ks.predict(run_copy, images)
    assert ks.load(shutil.move(run_copy / "model.keras", tmp_path)).output_shape == (None, 2)


def test_deleting_damaged_light_json_keeps_sure(run, run_copy, images):
    pixels = np.concatenate([images, BLANK])
    (run_copy / "light.json").write_text("{")
    with pytest.raises(ks.InputError, match="Delete it"):
        ks.predict(run_copy, pixels)
    (run_copy / "light.json").unlink()
    assert ks.predict(run_copy, pixels) == ks.predict(run, pixels)


def test_damaged_light_tflite_is_rebuilt(run, run_copy):
    content = (run_copy / "light.tflite").read_bytes()
    middle = len(content) // 2
    (run_copy / "light.tflite").write_bytes(content[:middle] + bytes(64) + content[middle + 64 :])
    rebuilt = litert_cache.load_litert_model(read_run(run_copy))
    np.testing.assert_equal(LiteRTRuntime(rebuilt, 1)(BLANK), LiteRTRuntime(content, 1)(BLANK))
    record = json.loads((run_copy / "light.json").read_text())
    del record["light_model"]  # as earlier releases wrote it
    (run_copy / "light.json").write_text(json.dumps(record))
    for length in (0, 5, middle, len(content) - 8):
        (run_copy / "light.tflite").write_bytes(content[:length])
        assert litert_cache.load_litert_model(read_run(run_copy)) == rebuilt


def test_predict_works_in_forked_child(run, files, python):
    code = """
import os, signal, sys
import keras_scaled as ks
expected = ks.predict(sys.argv[1], sys.argv[2])
if (child := os.fork()) == 0:
    signal.alarm(60)
    sys.exit(ks.predict(sys.argv[1], sys.argv[2]) != expected)
print(os.waitpid(child, 0)[1], ks.predict(sys.argv[1], sys.argv[2]) == expected)
"""
    assert python(code, run.path, files[0]).split() == ["0", "True"]


def test_predict_command_avoids_tensorflow_and_escapes_formulas(run, files, tmp_path, python):
    code = """
import os, sys
from keras_scaled.cli.main import main
os.chdir(sys.argv[1])
assert main(["predict", *sys.argv[2:], "--top=2", "--json"]) == 0
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    path = tmp_path / "out.csv"
    (record,) = json.loads(python(code, files[0].parent, run.path, files[0].name, f"--csv={path}"))
    with path.open(encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["file"], row["label2"]) == ("'=0.png", record["top"][1]["label"])
    assert (row["sure"], float(row["score"])) == (str(record["sure"]), record["score"])


def test_csv_does_not_overwrite_unrelated_file(run, files, tmp_path, capsys, undisturbed):
    command = ["predict", str(run.path), str(files[0]), f"--csv={tmp_path / 'a.csv'}"]
    assert main([*command, "--top=2"]) == main(command) == 0
    (tmp_path / "a.csv").write_text("file,label,score,sure,my notes\n")
    assert main(command) == 1
    assert "not from an earlier predict" in capsys.readouterr().err
    assert (tmp_path / "a.csv").read_text() == "file,label,score,sure,my notes\n"


def test_csv_preserves_user_edits(run, files, tmp_path, capsys, undisturbed):
    path = tmp_path / "a.csv"
    command = ["predict", str(run.path), str(files[0]), f"--csv={path}"]
    assert main(command) == 0
    original = path.read_bytes()
    path.write_bytes(corrected := original.replace(b",across,", b",acress,"))
    assert main(command) == 1
    assert "was edited" in capsys.readouterr().err
    assert path.read_bytes() == corrected != original

    copy = shutil.copy(path, tmp_path / "b.csv")  # which has no recorded digest
    for _ in range(2):
        assert main([*command[:-1], f"--csv={copy}"]) == 0
    assert [x.read_bytes() for x in sorted(tmp_path.glob("b*"))] == [corrected, original]

    with PredictionCsvWriter(copy):
        copy.write_text("edited during predict")
    assert (tmp_path / "b-backup-2.csv").read_text() == "edited during predict"


def test_evaluate_matches_run_and_temperature_undoes_smoothing(run):
    actual = ks.evaluate(run)
    assert actual["accuracy"] == run.test_accuracy == 1
    assert actual["sure_share"] == run.sure_share > 0.8
    assert actual["calibration_error"] == pytest.approx(run.calibration_error, abs=1e-5)
    assert run.temperature < 0.7 and run.calibration_error < 0.06


def test_all_exports_flag_ood_image(run, images, tmp_path):
    pixels = np.concatenate([images, BLANK])
    expected = [record["sure"] for record in ks.predict(run, pixels)]
    assert expected[-1] is False and sum(expected) > 3
    served = tf.saved_model.load(str(run.path / "serving/1"))
    encoded = tf.stack([tf.io.encode_png(image) for image in pixels])
    assert served.signatures["serving_default"](encoded)["sure"].numpy().tolist() == expected
    assert set(served.signatures["pixels"](tf.cast(pixels, tf.float32))) == {"scores"}
    litert_outputs = LiteRTRuntime(ks.export(run, tmp_path, "litert").read_bytes(), 1)(pixels)
    assert (litert_outputs["sure"][:, 0] > 0.5).tolist() == expected

    path = ks.export(run, tmp_path, "onnx", channels_first=True)
    nchw_inputs = {"pixels": pixels.transpose(0, 3, 1, 2).astype("float32")}
    actual, sure = onnxruntime.InferenceSession(path).run(None, nchw_inputs)
    np.testing.assert_allclose(actual, litert_outputs["scores"], atol=1e-5)
    assert sure.tolist() == expected
    properties = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert properties["labels"] == run.class_names


def test_widened_model_exports_without_sure(run, tmp_path):
    widened = ks.grow(ks.load(run), scaling=ks.Scaling(0.3, 1.5))
    assert set(LiteRTRuntime(ks.export(widened, tmp_path, "litert").read_bytes(), 1)(BLANK)) == {
        "scores"
    }


def test_integer_export_has_no_float_tensors(run, images, tmp_path):
    path = ks.export(run, tmp_path, "litert", integer=True, validation=None)
    interpreter = Interpreter(str(path))
    assert {x["dtype"] for x in interpreter.get_tensor_details()} == {np.uint8, np.int8, np.int32}
    assert interpreter.get_input_details()[0]["dtype"] == np.uint8
    assert interpreter.get_output_details()[0]["shape"].tolist() == [1, 3]
    actual = LiteRTRuntime(path.read_bytes(), 1)(np.concatenate([images, BLANK]))
    np.testing.assert_allclose(actual["scores"][:-1], ks.load(run)(images.astype("f")), atol=0.03)
    assert actual["sure"][-1] < 0.5 < np.median(actual["sure"])
    raw = interpreter.get_signature_runner()(pixels=np.concatenate([images, BLANK]))
    np.testing.assert_array_equal(raw["sure"], actual["sure"] > 0.5)
