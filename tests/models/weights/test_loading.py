import json
import shutil
import subprocess
import sys

import huggingface_hub
import keras
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import keras_scaled as ks
from keras_scaled.architecture.spec import Spec
from keras_scaled.models import applications
from keras_scaled.models.weights import timm, timm_file
from keras_scaled.models.weights.catalog import select_checkpoint
from keras_scaled.models.weights.timm_file import read_timm_file
from keras_scaled.storage import hash_content
from tests import timm_reference
from tests.timm_reference import B0, MOBILENET_V3_SMALL, RESNET18, V2_S

pytestmark = pytest.mark.usefixtures("synthetic_checkpoints")

ROWS, COLUMNS = np.mgrid[:96, :96]
FREQUENCIES = (0.11, 0.05), (0.02, 0.3), (-0.2, 0.07)
CHANNELS = [127.5 + 127.5 * np.sin(ROWS * a + COLUMNS * b) for a, b in FREQUENCIES]
WAVES = np.stack(CHANNELS, axis=-1, dtype="float32")[None]
LOGITS = {"input_shape": (96, 96, 3), "classifier_activation": None}
TINY = ks.Scaling(depth=0.1, width=0.1)


def assert_matches_timm(model, name, pixels=WAVES):
    expected = timm_reference.compute_logits(name, load_file(timm.fetch_checkpoint(name)), WAVES)
    np.testing.assert_allclose(model(pixels), expected, atol=1e-3)


def forbid_call(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


@pytest.fixture(scope="module")
def resnet(synthetic_checkpoints):
    return ks.ResNet(18, weights="imagenet", **LOGITS)


def test_resnet_matches_timm(resnet):
    assert_matches_timm(resnet, RESNET18)


def test_efficientnet_matches_timm_without_warning(caplog):
    assert_matches_timm(ks.EfficientNetB0(weights="imagenet", **LOGITS), B0)
    assert "grown" not in caplog.text


def test_mobilenet_v3_matches_timm():
    model = ks.MobileNet(3, variant="small", weights="imagenet", **LOGITS)
    assert_matches_timm(model, MOBILENET_V3_SMALL)


def test_imagenet21k_matches_timm_with_the_checkpoint_class_count():
    assert_matches_timm(ks.EfficientNetV2(weights="imagenet21k", **LOGITS), V2_S)


def test_fractional_phi_grows_smaller_checkpoint_and_warns(caplog):
    assert_matches_timm(ks.EfficientNet(phi=0.5, weights="imagenet", **LOGITS), B0)
    assert f"{B0}, grown" in caplog.text


def test_graph_is_independent_of_weights(resnet):
    def get_layer_configs(model):
        return [layer.get_config() for layer in model.layers[1:]]

    assert get_layer_configs(resnet) == get_layer_configs(ks.ResNet(18, **LOGITS))


def test_new_class_count_gets_zero_head_on_cached_backbone(resnet, monkeypatch):
    forbid_call(monkeypatch, huggingface_hub, "hf_hub_download")
    model = ks.ResNet(18, weights=RESNET18, classes=4, **LOGITS)
    assert not any(weight.any() for weight in model.get_layer("predictions").get_weights())
    np.testing.assert_equal(model.get_weights()[:-2], resnet.get_weights()[:-2])


def test_fourth_channel_is_initially_unused():
    model = ks.ResNet(18, weights="imagenet", **LOGITS | {"input_shape": (96, 96, 4)})
    assert_matches_timm(model, RESNET18, np.concatenate([WAVES, WAVES[..., :1]], axis=-1))


def test_gray_input_equals_three_equal_channels(resnet):
    def run_stem(model, pixels):
        """Exclude the border, where zero padding means a different gray in each channel."""
        return keras.Model(model.input, model.get_layer("stem_bn").output)(pixels)[:, 2:-2, 2:-2]

    gray = WAVES[..., :1]
    model = ks.ResNet(18, weights="imagenet", include_top=False, input_shape=(96, 96, 1))
    expected = run_stem(resnet, gray.repeat(3, -1))
    np.testing.assert_allclose(run_stem(model, gray), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *(({"phi": n}, f"tf_efficientnet_b{n}") for n in range(8)),
        *(({"family": "resnet", "depth": n}, f"resnet{n}") for n in (18, 34, 50, 101, 152)),
        *(
            ({"family": "efficientnet_v2", "variant": x}, f"tf_efficientnetv2_{x}")
            for x in ("b0", "b1", "b2", "b3", "s", "m", "l")
        ),
        ({"family": "efficientnet_v2", "variant": "b0", "phi": 2}, "tf_efficientnetv2_b2"),
        ({"family": "efficientnet_v2", "phi": -3}, "tf_efficientnetv2_s"),
        ({"family": "mobilenet", "version": 3, "phi": -1}, "mobilenetv3_large_100"),
        ({"phi": 3.9}, "tf_efficientnet_b3"),
        ({"phi": 8}, "tf_efficientnet_b7"),
        ({"scaling": ks.Scaling(3, 1.1, 0.5)}, "tf_efficientnet_b2"),
        ({"family": "resnet", "depth": 200}, "resnet152"),
        ({"family": "resnet", "depth": 50, "scaling": ks.Scaling(1.4, 1.2, 1.3)}, "resnet50"),
        ({"family": "resnet", "depth": 18, "scaling": ks.Scaling(depth=3)}, "resnet34"),
        ({"family": "resnet", "depth": 101, "scaling": ks.Scaling(depth=0.9)}, "resnet50"),
        ({"phi": -2}, "tf_efficientnet_b0"),
        ({"scaling": ks.Scaling(depth=0.5, width=1.4)}, "tf_efficientnet_b0"),
        ({"family": "resnet", "depth": 101, "phi": -3}, "resnet101"),
        (
            {"family": "mobilenet", "version": 2, "phi": -1, "convention": "torch"},
            "mobilenetv2_100",
        ),
    ],
)
def test_imagenet_selects_closest_checkpoint(size, expected):
    assert select_checkpoint("imagenet", Spec(**size)).name.startswith(f"timm/{expected}.")


@pytest.mark.parametrize(
    ("builder", "arguments", "message"),
    [
        (ks.EfficientNet, {"weights": "timm/efficientnet_b0.ra_in1k"}, 'convention="torch"'),
        (ks.ResNet, {"convention": "tf"}, 'convention="torch"'),
        (ks.EfficientNet, {"convention": "torch"}, 'convention="tf"'),
        (ks.EfficientNet, {"small_images": True}, "small_images"),
        (ks.MobileNet, {"phi": -1, "convention": "torch"}, "can be resized"),
        (ks.EfficientNet, {"weights": RESNET18}, "it is resnet18"),
        (ks.EfficientNet, {"classes": 0}, "classes"),
        (ks.ResNet, {"weights": RESNET18}, "different kinds"),
        (ks.ResNet, {"weights": "timm/resnet50.a1"}, "closest is 'timm/resnet50.a1_in1k'"),
        (ks.ResNet, {"shortcut": "pad"}, "different kinds"),
        (ks.ResNet, {"depth": 20}, "No ImageNet checkpoint"),
        (ks.ResNet, {"weights": True}, "weights must be"),
        (ks.ResNet, {"weights": "ImageNet"}, "There is no file ImageNet"),
        (ks.MobileNet, {"version": 2}, 'convention="torch"'),
        (ks.NiN, {}, "weights=None"),
        (ks.ResNet, {"weights": "imagenet21k"}, "for resnet50, only for .*efficientnetv2_s"),
        (ks.EfficientNetV2, {"variant": "b0", "weights": V2_S}, "different kinds"),
    ],
)
def test_invalid_arguments_raise_before_download_or_build(builder, arguments, message, monkeypatch):
    forbid_call(monkeypatch, timm, "fetch_checkpoint")
    forbid_call(monkeypatch, applications, "build_network")
    with pytest.raises(ks.InputError, match=message):
        builder(**{"weights": "imagenet", **arguments})


def test_offline_with_empty_cache_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ks.InputError, match=f"{RESNET18} is not in the cache"):
        ks.ResNet(18, weights="imagenet")


def test_corrupt_download_error_names_file(tmp_path, monkeypatch):
    (tmp_path / "truncated").write_bytes(timm.fetch_checkpoint(B0).read_bytes()[:100_000])
    monkeypatch.setattr(timm, "fetch_checkpoint", lambda _: tmp_path / "truncated")
    with pytest.raises(ks.InputError, match="truncated is damaged"):
        ks.EfficientNet(weights="imagenet")


def test_convert_state_dict_uses_every_tensor_once():
    checkpoint, tensors = ks.pretrained_weights()[B0], load_file(timm.fetch_checkpoint(B0))
    with pytest.raises(ks.InputError, match=r"unused tensors, such as conv_stem\.bias"):
        timm.convert_state_dict(checkpoint, tensors | {"conv_stem.bias": np.zeros(32)})
    del tensors["blocks.3.1.bn2.running_var"]
    with pytest.raises(ks.InputError, match=r"lacks the tensor 'blocks\.3\.1\.bn2\.running_var'"):
        timm.convert_state_dict(checkpoint, tensors)


def test_local_timm_file_needs_no_download(tmp_path, monkeypatch):
    shutil.copy(timm.fetch_checkpoint(B0), file := tmp_path / "model.safetensors")
    monkeypatch.setitem(timm_file._DIGESTS, hash_content(file)[:16], B0)
    with monkeypatch.context() as patch:
        forbid_call(patch, timm, "fetch_checkpoint")
        model = ks.EfficientNet(weights=file, **LOGITS)
    assert_matches_timm(model, B0)
    with pytest.raises(ks.InputError, match='convention="tf"'):
        ks.EfficientNet(weights=file, convention="torch")


def test_unknown_timm_file_requires_config_or_name(tmp_path):
    tensors = load_file(timm.fetch_checkpoint(B0))
    save_file(tensors, file := tmp_path / "custom.safetensors", {"saved": "again"})
    with pytest.raises(ks.InputError, match=r"config\.json"):
        read_timm_file(file)
    shutil.copy(file, renamed := tmp_path / "efficientnet_b0.ra_in1k.safetensors")
    assert read_timm_file(renamed)[0].convention == "torch"
    statistics = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.2, 0.2]}
    config = {"architecture": "tf_efficientnet_b0", "pretrained_cfg": statistics}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = read_timm_file(file)[0]
    assert (checkpoint.convention, checkpoint.mean) == ("tf", (0.5, 0.4, 0.3))
    save_file({"weight": np.zeros(3)}, file)
    with pytest.raises(ks.InputError, match="not one of timm's"):
        read_timm_file(file)


def test_catalog_does_not_import_keras():
    code = "import sys, keras_scaled as k; k.pretrained_weights(); print('keras' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def perturb_weights(model):
    """Add noise to every weight of `model`, including the input statistics."""
    random = np.random.default_rng(0)
    model.set_weights([w + random.uniform(0, 0.05, w.shape) for w in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    model = perturb_weights(ks.EfficientNet(scaling=TINY, classes=3, **LOGITS))
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_weights)
    model.save(directory / "model.keras")
    model.save_weights(directory / "model.weights.h5")
    keras.Sequential([keras.Input((96, 96, 3)), model]).save(directory / "nested.keras")
    return directory, model


@pytest.mark.parametrize("file", ["", "model.keras", "model.weights.h5", "nested.keras"])
def test_weights_load_from_file_or_run(saved_run, file):
    directory, model = saved_run
    loaded = ks.EfficientNet(scaling=TINY, classes=3, weights=directory / file, **LOGITS)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("builder", "arguments", "file", "message"),
    [
        (ks.EfficientNet, {"convention": "torch"}, "model.weights.h5", 'convention="tf"'),
        (ks.EfficientNet, {"small_images": True}, "model.keras", "small_images=False"),
        (ks.MobileNet, {"version": 2}, "model.keras", "it is efficientnet"),
        (ks.EfficientNet, {}, "missing.keras", "There is no file"),
    ],
)
def test_incompatible_file_is_rejected(saved_run, builder, arguments, file, message):
    with pytest.raises(ks.InputError, match=message):
        builder(scaling=TINY, weights=str(saved_run[0] / file), **arguments)


def test_small_images_weights_require_small_images(tmp_path):
    ks.MobileNet(scaling=TINY, small_images=True).save_weights(tmp_path / "small.weights.h5")
    with pytest.raises(ks.InputError, match="small_images=True"):
        ks.MobileNet(scaling=TINY, weights=tmp_path / "small.weights.h5")


def test_corrupt_and_foreign_files_are_rejected(saved_run, tmp_path):
    (tmp_path / "truncated.keras").write_bytes((saved_run[0] / "model.keras").read_bytes()[:5000])
    with pytest.raises(ks.InputError, match=r"truncated\.keras cannot be read"):
        ks.EfficientNet(weights=tmp_path / "truncated.keras")
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(tmp_path / "other.keras")
    with pytest.raises(ks.InputError, match="not a network from"):
        ks.EfficientNet(weights=tmp_path / "other.keras")


@pytest.mark.parametrize("head", ["gap", "dense"])
def test_gray_nin_initializes_color_nin_with_new_classes(head, tmp_path):
    options = {"scaling": TINY, "unit": "maxout", "head": head}
    gray = perturb_weights(ks.NiN(input_shape=(16, 16, 1), **options))
    gray.save(tmp_path / "model.keras")
    pixels = WAVES[:, :16, :16]
    color = ks.NiN(input_shape=(16, 16, 3), weights=tmp_path, **options)
    np.testing.assert_allclose(color(pixels), gray(pixels.mean(-1, keepdims=True)), atol=1e-4)
    other = ks.NiN(input_shape=(16, 16, 3), weights=tmp_path, classes=4, **options)
    np.testing.assert_allclose(other(pixels), 0.25)
