import logging

import pytest

import keras_scaled as ks
from keras_scaled.recipe.files import list_builtin_recipes, read_recipe, to_toml
from keras_scaled.recipe.overrides import parse_override
from keras_scaled.training.train import resolve_recipe

TEXT = '# Café\nbase = "resnet-cifar10"\nepochs = 3\n\n[augment]\npad = 2\n'


def write_recipe(tmp_path, content, name="mine.toml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def test_file_overrides_base_and_overrides_take_precedence(tmp_path):
    write_recipe(tmp_path, TEXT, "first.toml")
    recipe = read_recipe(write_recipe(tmp_path, 'base = "first.toml"\nseed = 4'), {"depth": 56})
    assert (recipe.epochs, recipe.steps, recipe.seed, recipe.network.depth) == (3, None, 4, 56)
    assert recipe.augment == ks.Augmentation(crop="pad", pad=2, flip=True)


def test_bom_and_crlf_are_accepted(tmp_path):
    windows = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    assert read_recipe(write_recipe(tmp_path, windows)) == read_recipe(write_recipe(tmp_path, TEXT))


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_recipe_round_trips_through_toml(name, tmp_path):
    recipe = read_recipe(name)
    assert read_recipe(write_recipe(tmp_path, to_toml(recipe))) == recipe


def test_command_line_overrides_are_parsed():
    texts = ["phi=1.5", "augment.flip=false", "cuts=[1, 2]", "shortcut=none", "crop=none"]
    recipe = read_recipe("resnet-imagenet", dict(map(parse_override, texts)))
    assert (recipe.network.phi, recipe.augment.flip, recipe.cuts) == (1.5, False, (1, 2))
    assert (recipe.network.shortcut, recipe.crop) == ("none", None)


def test_override_drops_conflicting_keys():
    assert read_recipe("quickstart", {"phi": 1}).network.scaling is None
    assert read_recipe("efficientnet-imagenet", {"scaling": ks.compound(1)}).network.phi is None
    assert read_recipe("resnet-cifar10", {"family": "nin"}).network.baseline.name == "nin_cifar"


def test_removing_weights_resets_train_stages():
    assert read_recipe("finetune", {"weights": "none"}).train_stages is None


def test_efficientnet_recipe_scales_with_phi():
    recipe = read_recipe("efficientnet-imagenet", {"phi": 4})
    assert (recipe.get_spec().size, recipe.data_config.crop) == (380, 380 / 412)
    assert recipe.get_spec().head_ops[1].rate == 0.4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs = 1\nlearning_rat = 1", "'learning_rat'.*'learning_rate'"),
        ("epochs = 1\nflip = true", "'flip'.*'augment.flip'"),
        ("[augment]\nepochs = 1", "'augment.epochs'.*'epochs'"),
        ("epochs = 0", "epochs = 0"),
        ("epochs = true", "epochs"),
        ("epochs = 1\nlearning_rate = nan", "learning_rate"),
        ("epochs = 1\nsteps = 1", "epochs or steps"),
        ("epochs = 1\nphi = 50", "phi"),
        ("epochs = 1\ndepth = 20", "depth is not a setting of efficientnet"),
        ("epochs = 1\naugment = 3", "augment is a table"),
        ("epochs = 1\ntrain_stages = 1", "random weights"),
        ("epochs = 1\nformat = 2", "upgrade"),
        ('base = "mine.toml"', "its own base"),
        ('base = "quikstart"', "nearest shipped recipe is 'quickstart'"),
        ('data = "C:\\Users"', "single quotes"),
        (TEXT.encode("utf-16"), "UTF-8"),
        pytest.param("#" * 2_000_000, "too large", id="large"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_recipe(write_recipe(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "overrides", "unused"),
    [
        ('base = "quickstart"', {"nesterov": True}, ["nesterov"]),
        ("epochs = 9\ncuts = [3]\ndecay = 0.5", {}, ["cuts", "decay"]),
        ("epochs = 9\nnesterov = false\ndecay = 0.1", {}, []),
        ('epochs = 9\nschedule = "step"\ncuts = [3]', {"schedule": "cosine"}, []),
        ('base = "resnet-cifar10"\nschedule = "cosine"', {}, []),
    ],
)
def test_unused_keys_produce_warnings(tmp_path, caplog, monkeypatch, content, overrides, unused):
    monkeypatch.setattr(logging.getLogger("keras_scaled"), "propagate", True)
    resolve_recipe(write_recipe(tmp_path, content), "sample", overrides)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == unused


def test_smaller_table_applies_below_baseline_and_can_be_overridden(tmp_path):
    for size, has_teacher in (({}, False), ({"image_size": 128}, True), ({"phi": -1}, True)):
        assert (read_recipe("finetune", size).teacher == "imagenet21k") == has_teacher
    assert read_recipe("finetune", {"image_size": 128, "weights": "none"}).teacher is None
    (path := tmp_path / "mine.toml").write_text('base = "finetune"\nepochs = 2\nimage_size = 96')
    recipe = read_recipe(path, {"batch_size": 8})
    assert (recipe.teacher, recipe.epochs, recipe.batch_size) == ("imagenet21k", 2, 8)
    path.write_text('base = "finetune"\n[smaller]\nimage_size = 96')
    with pytest.raises(ks.InputError, match="cannot set image_size"):
        read_recipe(path)


def test_finetune_accepts_a_family_without_imagenet21k_weights():
    assert read_recipe("finetune", {"family": "resnet"}).weights == "imagenet"


def test_disabling_the_probe_drops_the_keys_that_need_it():
    for overrides in ({"fit_head": "false"}, {"fit_head": False}, {"weights": "none"}):
        recipe = read_recipe("finetune", overrides)
        assert not (recipe.probe_first or recipe.refit_head)
    with pytest.raises(ks.InputError, match="set fit_head=true"):
        read_recipe("quickstart", {"refit_head": True})


def test_weights_select_their_network_unless_a_family_is_given(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'family = "mobilenet"\nversion = 3\nvariant = "small"\nimage_size = 96\nepochs = 1\n'
        "scaling = { width = 0.5 }"
    )
    expected = read_recipe(tmp_path / "recipe.toml").get_spec(5).cost
    assert read_recipe("finetune", {"weights": tmp_path}).get_spec(5).cost == expected
    grown = read_recipe("finetune", {"weights": tmp_path, "phi": 0, "image_size": 128}).get_spec()
    assert (grown.baseline.name, grown.multipliers.width, grown.size) == (
        "mobilenet3_small",
        1,
        128,
    )
    spec = read_recipe("finetune", {"weights": "timm/efficientnet_b2.ra_in1k"}).get_spec(1000)
    assert (spec.cost.params, spec.baseline.convention) == (9_109_994, "torch")
    assert (
        read_recipe("finetune", {"weights": tmp_path, "family": "resnet"}).network.family
        == "resnet"
    )


def test_finetune_b0_trains_more_stages_on_more_images():
    assert [read_recipe("finetune-b0").get_trainable_stages(count) for count in (540, 2000)] == [
        2,
        4,
    ]
    assert read_recipe("finetune", {"train_stages": "1"}).get_trainable_stages(2000) == 1
    with pytest.raises(ks.InputError, match=r"^train_stages = 'some'"):
        read_recipe("finetune", {"train_stages": "some"})
