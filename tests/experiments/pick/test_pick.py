"""Tests of `pick`'s selection on mocked trial results, and one end-to-end run."""

import json
import math

import numpy as np
import pytest
from PIL import Image

import keras_scaled as ks
from keras_scaled.cli.main import main
from keras_scaled.experiments.engine.trial_store import TrialResult
from keras_scaled.experiments.pick import plan
from keras_scaled.models.weights.timm import fetch_checkpoint
from keras_scaled.recipe.files import read_recipe
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.runs.run import read_run

pytestmark = pytest.mark.usefixtures("synthetic_checkpoints")

VAL_COUNT = 60


def get_macs(trial):
    return trial.recipe.get_spec(3).cost.macs


@pytest.fixture
def mock_losses(mock_training, monkeypatch):
    """Return a function that mocks each trial's loss `before` and `after` training."""
    monkeypatch.setattr(plan, "fetch_checkpoint", lambda name: None)

    def install(
        before,
        after=None,
        noise=0.0,
        seconds=1,
        teacher_lead=(-0.05, 0.05),
        milliseconds=lambda cost: 1 + cost / 20e6,
    ):
        def create_result(trial):
            if trial.kind == "timing":
                return TrialResult(1, latency_ms=milliseconds(get_macs(trial)))
            if trial.kind == "probe":
                loss = before(trial)
                if loss is None:
                    return TrialResult(1, "No download.")
                return TrialResult(1, None, 0.8, 400, val_losses=[loss], loss=loss)
            jitter = np.random.default_rng(get_macs(trial)).normal(0, noise, VAL_COUNT)
            offset = (after or before)(trial)
            losses = np.linspace(0, 1, VAL_COUNT) + offset + jitter - jitter.mean()
            # Test accuracy rises with the validation loss, to detect selection on the test split.
            scores = {"val_losses": list(losses), "test_accuracy": losses.mean() / 10}
            if trial.recipe.teacher:
                scores["teacher_losses"] = list(np.linspace(0, 1, VAL_COUNT) + 0.1)
                scores |= {"teacher_accuracy": 0.9, "teacher_lead": teacher_lead}
            return TrialResult(min(seconds, trial.time_limit), None, 0.9, VAL_COUNT, **scores)

        return mock_training(create_result)

    return install


def loss_near_160(trial):
    """MobileNetV3-Large at 160 px is best within 130M MACs, and B0 at 128 px is close."""
    return 0.3 + abs(trial.recipe.image_size - 160) / 2000


def loss_near_128(trial):
    """B0 at 128 px is best, and MobileNetV3-Large, which has more parameters, is close."""
    return 0.3 + abs(trial.recipe.image_size - 128) / 2000


def get_pruning_loss(trial):
    """Within 60M MACs, the pruned networks are best."""
    multipliers = trial.recipe.get_spec(3).multipliers
    return 0.3 if min(multipliers.depth, multipliers.width) < 1 else 0.5 - get_macs(trial) / 1e10


def test_pruned_leader_must_beat_unpruned_network_on_val_loss(mock_losses, stripes, tmp_path):
    executed = mock_losses(get_pruning_loss, after=lambda trial: 1 - get_pruning_loss(trial))
    output = ks.pick(stripes, macs=60e6, out=tmp_path / "out")
    runs = [x for x in executed if x.kind == "run"]
    assert [("," in x.name, x.recipe.teacher) for x in runs] == [
        (True, "imagenet21k"),
        (False, "imagenet21k"),
    ]
    assert (output.result["best"]["resolution"], output.result["tie"]) == (112, False)
    assert len(output.result["frontier"]) == sum(x.kind == "probe" for x in executed) > 2
    assert (output.path / "best/data.json").read_text() == output.result["best"]["name"]
    assert "data:image/svg+xml" in (output.path / "report.html").read_text()
    assert any("Unlabeled photos would help" in note for note in output.notes)
    assert "-5 to +5 points" in output.answer


@pytest.mark.parametrize(
    ("loss", "expected_size"),
    [
        (loss_near_160, 160),
        (loss_near_128, 160),
        (lambda trial: 0.3 if "b0" in trial.recipe.weights else 0.4, 128),
    ],
)
def test_close_runner_up_with_more_parameters_replaces_the_leader(
    mock_losses, stripes, tmp_path, loss, expected_size
):
    executed = mock_losses(loss)
    ks.pick(stripes, macs=130e6, out=tmp_path / "out")
    assert [x.recipe.image_size for x in executed if x.kind == "run"] == [expected_size]


@pytest.mark.parametrize(
    ("macs", "teacher_lead", "overrides", "expected_weights"),
    [
        (130e6, (-0.05, 0.05), {}, [0.125]),
        (130e6, (0.02, 0.2), {}, [0.125, 4]),
        (130e6, (0.02, 0.2), {"teacher_weight": 2}, [2]),
        (1500e6, (0.02, 0.2), {}, [4]),
        (1500e6, (-0.2, -0.02), {}, [4, 0.125]),
    ],
)
@pytest.mark.parametrize("weak_loss", [0.05, 0.4])
def test_validation_decides_the_teacher_weight(
    mock_losses, stripes, tmp_path, macs, teacher_lead, overrides, expected_weights, weak_loss
):
    """At 160 px, 130M MACs fit MobileNetV3-Large, and 1,500M the teacher's own network."""

    def get_probe_loss(trial):
        return 0.3 if trial.recipe.image_size == 160 else 0.9

    def get_loss(trial):
        return weak_loss if trial.recipe.teacher_weight == 0.125 else 0.3

    executed = mock_losses(get_probe_loss, get_loss, teacher_lead=teacher_lead)
    output = ks.pick(stripes, macs=macs, out=tmp_path / "out", **overrides)
    runs = [x for x in executed if x.kind == "run"]
    assert [x.recipe.teacher_weight for x in runs] == expected_weights
    best = min(runs, key=get_loss)
    assert output.result["best"]["teacher_weight"] == best.recipe.teacher_weight
    assert any("would help" in note for note in output.notes) == (get_loss(best) > 0.1)


def test_unlabeled_images_get_the_full_teacher_weight(mock_losses, stripes, tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "unlabeled.png")
    executed = mock_losses(loss_near_160)
    ks.pick(stripes, macs=130e6, out=tmp_path / "out", unlabeled=tmp_path)
    assert {x.recipe.teacher_weight for x in executed if x.kind == "run"} == {4}


@pytest.mark.parametrize(
    ("losses", "overrides", "expected_crop", "probed_crops"),
    [
        ({0.85: 0.295, 0.7: 0.1}, {}, None, [0.85]),
        ({0.85: 0.2, 0.7: 0.31}, {}, 0.85, [0.85, 0.7]),
        ({0.85: 0.2, 0.7: 0.28}, {}, 0.7, [0.85, 0.7]),
        ({0.85: 0.2, 0.7: 0.2}, {"crop": "none"}, None, []),
        ({0.85: 0.2, 0.7: 0.2}, {"augment.crop": "none"}, None, []),
    ],
)
def test_linear_probe_selects_the_center_crop(
    mock_losses, stripes, tmp_path, losses, overrides, expected_crop, probed_crops
):
    def get_loss(trial):
        return losses.get(trial.recipe.crop, 0.3 if trial.recipe.image_size == 160 else 0.9)

    executed = mock_losses(get_loss)
    output = ks.pick(stripes, macs=130e6, out=tmp_path / "out", **overrides)
    *probes, run = executed
    assert [x.recipe.crop for x in probes if x.recipe.crop] == probed_crops
    assert run.recipe.crop == output.result["best"]["crop"] == expected_crop
    assert any("crop=none" in note for note in output.notes) == bool(expected_crop)


def test_full_size_student_is_distilled_too(mock_losses, stripes, tmp_path):
    executed = mock_losses(lambda trial: 0.3 if "b0" in trial.recipe.weights else 0.4)
    ks.pick(stripes, macs=700e6, out=tmp_path / "out")
    (recipe,) = (x.recipe for x in executed if x.kind == "run")
    assert (recipe.image_size, recipe.teacher, recipe.network.drop_path) == (288, "imagenet21k", 0)


@pytest.mark.parametrize(("overrides", "expected"), [({}, 2.1e-4), ({"learning_rate": 1e-3}, 1e-3)])
def test_small_weights_get_a_lower_default_learning_rate(
    mock_losses, stripes, tmp_path, overrides, expected
):
    executed = mock_losses(lambda trial: 0.3 if "small" in trial.recipe.weights else 0.4)
    ks.pick(stripes, macs=130e6, out=tmp_path / "out", **overrides)
    assert executed[-1].recipe.learning_rate == pytest.approx(expected)


def test_pick_parses_limit_from_text(mock_losses, stripes, tmp_path):
    mock_losses(loss_near_160)
    assert ks.pick(stripes, macs="130M", out=tmp_path / "out").result["limits"] == {"macs": 130e6}


def test_insignificant_difference_is_reported_as_tie(mock_losses, stripes, tmp_path):
    mock_losses(get_pruning_loss, after=lambda trial: 0.3, noise=0.3)
    output = ks.pick(stripes, macs=60e6, out=tmp_path / "out")
    assert output.result["tie"]
    assert "a tie with" in output.answer


def test_pick_without_limits_trains_finetune(mock_losses, stripes, tmp_path):
    executed = mock_losses(loss_near_160)
    ks.pick(stripes, out=tmp_path / "out")
    (trial,) = executed
    expected = read_recipe("finetune", {"weights": "timm/tf_efficientnetv2_s.in21k"})
    assert compute_identity(trial.recipe) == compute_identity(expected)


@pytest.mark.parametrize("limit", [1.5, 4, 9, 60])
def test_trained_networks_meet_latency_limit(mock_losses, stripes, tmp_path, limit):
    executed = mock_losses(lambda trial: 10 / math.log(get_macs(trial)))
    result = ks.pick(stripes, latency_ms=limit, out=tmp_path / "out").result
    best = result["best"]
    probed_macs = {get_macs(x) for x in executed if x.kind == "probe"}
    assert all(x["macs"] in probed_macs for x in result["frontier"] if x["untrained_accuracy"])
    plot = (tmp_path / "out/plots/accuracy.svg").read_text()
    assert ("latency, ms" in plot, ">limit<" in plot, "million MACs" in plot) == (True, True, False)
    assert 0.5 * limit < best["latency_ms"] == 1 + best["macs"] / 20e6
    assert all(1 + get_macs(x) / 20e6 <= 0.8 * limit for x in executed if x.kind == "run")


def test_infeasible_latency_raises_after_one_timing(mock_losses, stripes, tmp_path):
    executed = mock_losses(loss_near_160)
    with pytest.raises(ks.InputError, match=r"the smallest one takes 1\.0\d ms"):
        ks.pick(stripes, latency_ms=1, out=tmp_path / "out")
    assert len(executed) == 1


def test_minutes_limits_trial_time(mock_losses, stripes, tmp_path):
    executed = mock_losses(get_pruning_loss, seconds=100)
    output = ks.pick(stripes, macs=60e6, minutes=2, out=tmp_path / "out")
    (run,) = (x for x in executed if x.kind == "run")
    assert run.time_limit + len(executed) - 1 < 120
    assert any("Time ran out" in note for note in output.notes)


def test_unavailable_checkpoint_is_skipped(mock_losses, stripes, tmp_path, monkeypatch):
    mock_losses(lambda x: None if "b0" in x.recipe.weights else loss_near_160(x))
    with monkeypatch.context() as offline, pytest.raises(ks.InputError, match="not in the cache"):
        offline.setattr(plan, "fetch_checkpoint", fetch_checkpoint)
        ks.pick(stripes, macs=130e6, out=tmp_path / "out")
    output = ks.pick(stripes, macs=130e6, out=tmp_path / "out")
    assert any(
        note.startswith("efficientnet-b0") and "No download" in note for note in output.notes
    )


@pytest.mark.parametrize("edited", [False, True])
def test_interrupted_pick_keeps_best_and_resumes(mock_losses, stripes, tmp_path, edited):
    def fail_if_unpruned(trial):
        if "," not in trial.name:
            raise OSError("No space left on device")
        return 0.5

    out = tmp_path / "out"
    mock_losses(get_pruning_loss, fail_if_unpruned)
    with pytest.raises(OSError, match="No space"):
        ks.pick(stripes, macs=60e6, out=out)
    assert "," in (out / "best/data.json").read_text()
    if edited:
        (out / "best/mine.txt").write_text("mine")
    executed = mock_losses(get_pruning_loss, lambda trial: 0.1)
    ks.pick(stripes, macs=60e6, out=out)
    assert len(executed) == 1
    assert (out / "best/data.json").read_text() == "mobilenet3_large at 112 px"
    assert [x.read_text() for x in out.glob("best-*/mine.txt")] == ["mine"] * edited
    assert len(list(out.glob("best*"))) == 1 + edited
    with pytest.raises(ks.InputError, match="macs was"):
        ks.pick(stripes, macs=64e6, out=out)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--macs=lots", "such as 600e6"),
        ("--macs=-1", "macs"),
        ("--minutes=0", "minutes"),
        ("--latency_ms=nan", "latency_ms"),
        ("--format=tflite", "choose from"),
        ("--set=image_size=96", "pick chooses the size"),
        ("--set=macs=5", "a flag of its own"),
        ("--set=weights=none", "use search"),
        ("--set=family=nin", "no linear head"),
        ("--set=weights=timm/mobilenetv1_100.ra4_e3600_r224_in1k", "cannot resize mobilenet1"),
        ("photos", "--data=photos"),
    ],
)
def test_pick_rejects_invalid_flags(flag, message, stripes, tmp_path, capsys, undisturbed):
    assert main(["pick", f"--data={stripes}", f"--out={tmp_path / 'out'}", flag]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_family_or_weights_selects_base_network(mock_losses, stripes, tmp_path):
    def get_trial_specs(name, **keys):
        executed = mock_losses(loss_near_160)
        ks.pick(stripes, macs=60e6, out=tmp_path / name, **keys)
        return [trial.recipe.get_spec(3) for trial in executed]

    assert {x.baseline.name for x in get_trial_specs("a", family="resnet")} == {"resnet18"}
    file = fetch_checkpoint("timm/resnet18.a1_in1k")
    assert {x.baseline.name for x in get_trial_specs("b", weights=file)} == {"resnet18"}
    small = ks.EfficientNet(scaling=ks.Scaling(0.25, 0.2), classes=3)
    small.save(tmp_path / "small.keras")
    specs = get_trial_specs("c", weights=tmp_path / "small.keras")
    assert max(x.cost.params for x in specs) == ks.cost(small).params


def test_unreadable_unlabeled_image_stops_pick_before_any_result(stripes, tmp_path):
    ks.ResNet(20, scaling=ks.Scaling(0.5, 0.5), classes=3).save(tmp_path / "start.keras")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/empty.jpg").write_bytes(b"not an image")
    options = {"weights": tmp_path / "start.keras", "unlabeled": tmp_path / "photos"}
    with pytest.raises(ks.InputError, match=r"(?s)unlabeled images.*empty\.jpg"):
        ks.pick(stripes, params=4000, out=tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/trials/*.json"))


def test_pick_end_to_end_writes_run_within_limits(stripes, tmp_path):
    start = ks.ResNet(20, scaling=ks.Scaling(0.5, 0.5), classes=3)
    start.save(tmp_path / "start.keras")
    network = {"weights": tmp_path / "start.keras"}
    output = ks.pick(stripes, params=4000, minutes=0.1, out=tmp_path / "out", **network)
    best = read_run(output.path / "best")
    assert ks.cost(ks.load(best)).params == output.result["best"]["params"] <= 4000
    assert best.val_accuracy == output.result["best"]["val_accuracy"]
    assert any("too few validation images" in note for note in output.notes)
    assert any("shortened" in note for note in output.notes)
    assert ks.train(best.path / "recipe.toml", out=best.path) == best
    assert json.loads((output.path / "result.json").read_text())["frontier"]
