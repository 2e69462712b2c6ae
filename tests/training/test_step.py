"""The training step, against NumPy implementations of the papers' update rules."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_scaled.runs.checkpoint import read_checkpoint
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.training.linear_probe import fit_linear_probe
from keras_scaled.training.optimizers import _orthogonalize
from keras_scaled.training.step import read_variables
from tests.training.stages import build_trainer, create_loop, run_steps, run_training

RATE, DECAY = 0.05, 0.01


def apply_sgd(w, g, decay, state, _):
    state["m"] = 0.9 * state.get("m", 0) + g + decay * w
    return w - RATE * state["m"]


def apply_rmsprop(w, g, decay, state, _):
    g = g + decay * w
    state["v"] = 0.9 * state.get("v", 1) + 0.1 * g**2
    state["m"] = 0.9 * state.get("m", 0) + RATE * g / np.sqrt(state["v"] + 1e-3)
    return w - state["m"]


def apply_adamw(w, g, decay, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    size = RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w * (1 - RATE * decay) - size * state["m"] / (np.sqrt(state["v"]) + 1e-7)


def test_recomputing_batch_norm_statistics_leaves_weights_unchanged(tiny_recipe):
    trainer, pipeline = build_trainer(tiny_recipe, norm_momentum=0.99)
    model, batches = trainer.model.network, pipeline.iterate_training(0, 20)
    trainer.train_step(batches, 0, 0.1)
    before = read_variables(model.trainable_weights)
    trainer.recompute_batch_norm_statistics(batches)
    assert all(
        (a == b).all() for a, b in zip(before, read_variables(model.trainable_weights), strict=True)
    )
    batch_norm = model.get_layer("stage1_layer1_bn")
    x = keras.Model(model.input, batch_norm.input)(pipeline.data.splits["train"].images(range(96)))
    np.testing.assert_allclose(batch_norm.moving_variance.numpy(), np.var(x, (0, 1, 2)), rtol=0.15)


@pytest.mark.parametrize("rule", [apply_sgd, apply_rmsprop, apply_adamw])
def test_updates_match_numpy_with_label_smoothing_and_ema(tiny_recipe, rule):
    settings = {
        "optimizer": rule.__name__.removeprefix("apply_"),
        "label_smoothing": 0.1,
        "average": 0.9999,
    }
    trainer, pipeline = build_trainer(tiny_recipe, **settings)
    reference, _ = build_trainer(tiny_recipe, **settings)
    model, weights = reference.model.network, reference.weights
    states, average = [{} for _ in model.trainable_weights], read_variables(weights)
    for step, (images, labels) in enumerate(pipeline.iterate_training(0, 3)):
        with tf.GradientTape() as tape:
            log_scores = tf.nn.log_softmax(model(images, training=True))
            loss = -tf.reduce_sum((0.9 * tf.one_hot(labels, 3) + 0.1 / 3) * log_scores) / 16
        gradients = tape.gradient(loss, model.trainable_weights)
        for w, g, state in zip(model.trainable_weights, gradients, states, strict=True):
            w.assign(rule(w.numpy(), g.numpy(), 0 if "_bn" in w.path else DECAY, state, step + 1))
        ema_decay = (1 + step) / (10 + step)
        average = [
            ema_decay * a + (1 - ema_decay) * w
            for a, w in zip(average, read_variables(weights), strict=True)
        ]
    actual = [*run_steps(trainer, pipeline, 3), *read_variables(trainer.ema_weights)]
    for a, b in zip(actual, [*read_variables(weights), *average], strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(27, 8), (8, 40)])
def test_muon_preserves_singular_vectors_and_equalizes_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape).astype("float32")
    u, _, v = np.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ _orthogonalize(tf.constant(matrix)).numpy() @ v.T
    np.testing.assert_allclose(inner, np.diag(np.diag(inner)), atol=1e-4)
    assert 0.6 < np.diag(inner).min() <= np.diag(inner).max() < 1.3


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [({"accumulate": 4}, 1e-5), ({"xla": True}, 1e-5), ({"precision": "mixed_float16"}, 5e-3)],
    ids=str,
)
def test_accumulation_xla_and_float16_give_the_same_update(tiny_recipe, change, tolerance):
    expected = run_steps(*build_trainer(tiny_recipe, batch_norm=False), 3)
    actual = run_steps(*build_trainer(tiny_recipe, batch_norm=False, **change), 3)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance)


def test_evaluation_counts_each_sample_once(tiny_recipe):
    trainer, pipeline = build_trainer(tiny_recipe)
    run_steps(trainer, pipeline, 3)
    split = pipeline.data.splits["test"]
    scores = tf.nn.softmax(trainer.model.network(split.images(range(37)))).numpy()
    result = trainer.evaluate(pipeline.iterate_split("test"))
    np.testing.assert_array_equal(result.labels, split.labels)
    np.testing.assert_allclose(result.losses, -np.log(scores[range(37), split.labels]), atol=1e-5)


def test_cached_features_and_images_give_the_same_update(tiny_recipe, tmp_path, monkeypatch):
    build_trainer(tiny_recipe)[0].model.network.save(tmp_path / "start.keras")
    settings = {"weights": str(tmp_path / "start.keras"), "train_stages": 1}
    cached = build_trainer(tiny_recipe, **settings)
    monkeypatch.setattr("keras_scaled.training.input_pipeline.MAX_FEATURE_BYTES", 0)
    direct = build_trainer(tiny_recipe, **settings)
    assert type(cached[1]) is not type(direct[1])
    before = read_variables(cached[0].weights)
    after = zip(
        cached[0].weights, run_steps(*cached, 8), run_steps(*direct, 8), before, strict=True
    )
    for weight, a, b, initial in after:
        np.testing.assert_allclose(a, b, atol=1e-5)
        assert (a != initial).any() == weight.path.startswith(("stage3", "class_maps"))


@pytest.mark.parametrize(
    "name",
    [pytest.param("efficientnet-imagenet-tpu", marks=pytest.mark.slow), "resnet-imagenet-tpu"],
)
def test_tpu_step_has_static_shapes_and_compiles_in_bfloat16(name, stripes):
    settings = {"scaling": {"depth": 0.3, "width": 0.1}, "image_size": 32, "batch_size": 4}
    trainer, pipeline = build_trainer(name, data=stripes, strategy="default", **settings)
    arguments = (
        next(pipeline.iterate_training(0, 1)),
        tf.constant(0),
        tf.constant(0),
        tf.constant(0.01),
    )
    step = tf.function(trainer._train_micro_batch, jit_compile=True, autograph=False)
    assert all(
        spec.shape.is_fully_defined() for spec in pipeline.iterate_training(0, 1).element_spec
    )
    program = step.experimental_get_compiler_ir(*arguments)(stage="hlo")
    assert any("bf16" in line and "convolution(" in line for line in program.splitlines())
    assert "[<=" not in program  # how XLA writes a dynamic size
    assert np.isfinite(step(*arguments)).all()


@pytest.mark.parametrize("train_stages", [None, 1])
def test_linear_probe_uses_every_training_image(tiny_recipe, tmp_path, train_stages):
    resnet = {"family": "resnet", "depth": 20, "scaling.depth": 0.3}
    build_trainer(tiny_recipe, **resnet)[0].model.network.save(tmp_path / "start.keras")
    settings = {"weights": tmp_path / "start.keras", "train_stages": train_stages, "fit_head": True}
    trainer, pipeline = build_trainer(tiny_recipe, **resnet, **settings)
    create_loop(trainer, pipeline, tmp_path)
    split, model = pipeline.data.splits["train"], trainer.model.network
    pooled = keras.Model(model.input, model.get_layer("avg_pool").output)
    features = pooled(split.images(range(len(split)))).numpy()
    expected_head = fit_linear_probe(trainer.task, features, split.labels)[:2]
    for actual, expected in zip(
        read_variables(trainer.model.head_weights), expected_head, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_batch_norm_warmup_gives_valid_statistics_in_a_short_run(tiny_recipe):
    settings = {
        "family": "mobilenet",
        "scaling": {"depth": 0.2, "width": 0.2},
        "small_images": True,
    }
    trainer, pipeline = build_trainer(tiny_recipe, **settings, optimizer="adamw")
    run_steps(trainer, pipeline, 12, 0.01)
    assert trainer.evaluate(pipeline.iterate_split("test")).accuracy > 0.8


@pytest.mark.parametrize("frozen", [True, False])
def test_freeze_norm_freezes_scales_and_statistics(tiny_recipe, tmp_path, frozen):
    build_trainer(tiny_recipe)[0].model.network.save(tmp_path / "start.keras")
    trainer, pipeline = build_trainer(
        tiny_recipe, weights=tmp_path / "start.keras", freeze_norm=frozen
    )
    weights, before = trainer.weights, read_variables(trainer.weights)
    changed = {
        w.path: (a != b).any()
        for w, a, b in zip(weights, before, run_steps(trainer, pipeline, 2), strict=True)
    }
    assert {changed[path] for path in changed if "_bn" in path} == {not frozen}
    assert all(changed[path] for path in changed if "_conv" in path)


def test_crop_margin_removes_a_border(tiny_recipe, stripes):
    split = build_trainer(tiny_recipe, image_size=12, crop_margin=4)[1].data.splits["test"]
    np.testing.assert_array_equal(
        split.images(range(37)), np.load(stripes)["x_test"][:, 2:14, 2:14]
    )


@pytest.mark.parametrize(("monitor", "best"), [("accuracy", 1), ("loss", 2)])
def test_monitor_selects_the_best_epoch(tiny_recipe, tmp_path, monkeypatch, monitor, best):
    trainer, pipeline = build_trainer(tiny_recipe, monitor=monitor)
    labels = np.zeros(1)
    # The first epoch is correct with a high loss, and the second incorrect with a lower loss.
    results = (
        Evaluation(labels, labels + error, labels, labels + 2 - error) for error in (0, 1, 0)
    )
    monkeypatch.setattr(trainer, "train_step", lambda *_: np.zeros(2))
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: next(results))
    result = run_training(trainer, pipeline, tmp_path)
    assert (result.progress.best_epoch, result.val_accuracy) == (best, 2 - best)


def test_checkpoint_of_other_trainable_layers_resets_only_the_optimizer(tiny_recipe, tmp_path):
    build_trainer(tiny_recipe)[0].model.network.save(tmp_path / "start.keras")
    settings = {"weights": tmp_path / "start.keras", "average": 0.9}
    stopped, pipeline = build_trainer(tiny_recipe, train_stages=1, **settings)
    run_training(stopped, pipeline, tmp_path, fraction=0.25)
    saved = read_checkpoint(tmp_path).state
    trainer, pipeline = build_trainer(tiny_recipe, **settings)
    initial_optimizer_state = read_variables(trainer.optimizer.variables)
    loop = create_loop(trainer, pipeline, tmp_path)
    count = len(trainer.weights)
    expected = [*saved[:count], *initial_optimizer_state, *saved[-count:]]
    np.testing.assert_equal(read_variables(trainer.state), expected)
    loop.run_until(5)
    assert (loop.progress.step, trainer.optimizer.iterations.numpy()) == (5, 2)
