"""`fit` and `predict` of a tuned model against Keras's own."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from keras_scaled.cpu_backend import library
from keras_scaled.models.patching import tune

LOSS = "sparse_categorical_crossentropy"
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 6, 6, 3), np.uint8)
LABELS = np.arange(10) % 3


def build_model():
    keras.utils.set_random_seed(0)
    stack = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3, activation="tanh"), layers.Flatten()]
    return keras.Sequential([keras.Input((6, 6, 3)), *stack, layers.Dense(3, "softmax")])


def fit_model(model, optimizer, **options):
    model.compile(optimizer, LOSS, metrics=["accuracy"], **options)
    history = model.fit(IMAGES, LABELS, 5, epochs=3, shuffle=False, verbose=0).history
    return [*history.values(), *model.get_weights(), *(v.numpy() for v in optimizer.variables)]


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: optimizers.Adam(0.01, 0.8, 0.99, 1e-3),
        lambda: optimizers.Adam(0.01, amsgrad=True),
        lambda: optimizers.Adam(0.01, gradient_accumulation_steps=2, use_ema=True),
        lambda: optimizers.AdamW(optimizers.schedules.CosineDecay(0.01, 6), 0.1, clipnorm=0.1),
        lambda: optimizers.SGD(0.1),
        lambda: optimizers.SGD(0.1, 0.9),
        lambda: optimizers.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01)),
    ],
)
def test_fit_matches_stock_weights_and_optimizer_state(make_optimizer):
    actual = fit_model(tune(build_model()), make_optimizer())
    assert_close(actual, fit_model(build_model(), make_optimizer()))


def test_update_preserves_tensors_that_alias_weights():
    model = tune(build_model())
    model.compile("adam", LOSS)
    before, reads = model.get_weights(), [tf.identity(weight.value) for weight in model.weights]
    model.train_on_batch(IMAGES, LABELS)
    np.testing.assert_equal([read.numpy() for read in reads], before)
    assert not np.array_equal(model.get_weights()[0], before[0])


def test_sample_weights_match_stock():
    def train_weights(model):
        model.compile("adam", LOSS)
        model.fit(IMAGES, LABELS, 4, sample_weight=np.arange(10) / 5, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(train_weights(tune(build_model())), train_weights(build_model()))


def test_learning_rate_change_between_epochs_applies():
    def train_weights(model):
        model.compile("adam", LOSS)
        rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 * epoch)
        model.fit(IMAGES, LABELS, epochs=3, shuffle=False, verbose=0, callbacks=[rates])
        return model.get_weights()

    assert_close(train_weights(tune(build_model())), train_weights(build_model()))


NEEDS_DYNAMIC_LABELS = pytest.mark.needs("keras", "3.16", "The stock loss needs the labels' shape.")


@pytest.mark.parametrize(
    "declared",
    [(None, 1), *(pytest.param(x, marks=NEEDS_DYNAMIC_LABELS) for x in ((None, None), None))],
)
def test_accuracy_metric_uses_runtime_label_shape(declared):
    def fit_accuracy(model):
        specs = tf.TensorSpec((None, 6, 6, 3)), tf.TensorSpec(declared, tf.int64)
        batches = tf.data.Dataset.from_generator(
            lambda: [(IMAGES, LABELS[:, None])], output_signature=specs
        )
        model.compile("adam", LOSS, metrics=["accuracy"])
        return model.fit(batches.repeat(), steps_per_epoch=1, verbose=0).history["accuracy"]

    assert fit_accuracy(tune(build_model())) == fit_accuracy(build_model())


def test_failed_fit_resets_metrics():
    model = tune(build_model())
    model.compile("adam", LOSS, metrics=["accuracy"])
    accuracy = np.mean(model.predict(IMAGES).argmax(1) == LABELS)
    with pytest.raises(ValueError, match="rank"):
        model.fit(IMAGES, np.eye(3)[LABELS], verbose=0)
    assert model.fit(IMAGES, LABELS, verbose=0).history["accuracy"] == pytest.approx([accuracy])
    assert 0 < accuracy < 1


def test_sparse_gradients_use_stock_update():
    def train_weights(prepare):
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(4, 3), layers.Activation("softmax")]
        model = prepare(keras.Sequential([keras.Input((), dtype="int32"), *stack]))
        model.compile("adam", LOSS)
        model.train_on_batch(LABELS, LABELS)
        return model.get_weights()

    assert_close(train_weights(tune), train_weights(lambda model: model))


def test_train_step_is_traced_once_with_one_update_op():
    model, graphs = tune(build_model()), []
    step = model.train_step
    model.train_step = lambda data: graphs.append(tf.compat.v1.get_default_graph()) or step(data)
    fit_model(model, optimizers.Adam())
    assert len(graphs) == 1
    assert [op.type for op in graphs[0].get_operations()].count(library.UPDATE_OP) == 1


@pytest.mark.parametrize("copy", ["file", "pickle"])
def test_restored_model_resumes_training(copy, tmp_path):
    model = tune(build_model())
    fit_model(model, optimizers.Adam(0.01))
    model.save(tmp_path / "model.keras")
    if copy == "file":
        restored = keras.saving.load_model(tmp_path / "model.keras")
    else:
        restored = pickle.loads(pickle.dumps(model))
    for instance in (model, restored):
        instance.train_on_batch(IMAGES, LABELS)
    assert_close(restored.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (IMAGES[:1], {}),
        (IMAGES, {"batch_size": 4}),
        (IMAGES[::-1, :, ::-1].astype("float32"), {"batch_size": 5}),
        (IMAGES.astype("float64"), {}),
        (IMAGES, {"batch_size": 4, "steps": 2}),
    ],
)
def test_predict_matches_stock_with_one_trace(images, options):
    model, traced = tune(build_model()), []
    step = model.predict_step
    model.predict_step = lambda data: traced.append(data) or step(data)
    assert_close(model.predict(x=images, **options), build_model().predict(images, **options))
    assert len(traced) == 1


def test_predict_shows_progress_and_calls_callbacks(capsys):
    model, batches = tune(build_model()), []
    model.predict(IMAGES, 4, 0)
    assert not capsys.readouterr().out
    model.predict(IMAGES, 4)
    assert "3/3" in capsys.readouterr().out
    callback = keras.callbacks.LambdaCallback(
        on_predict_batch_end=lambda batch, logs: batches.append(batch)
    )
    model.predict(IMAGES, 4, callbacks=[callback])
    assert batches == [0, 1, 2]


def test_subclass_methods_are_not_patched():
    class Doubling(keras.Model):
        def predict(self, x):
            return 2 * x

    inputs = keras.Input((6, 6, 3))
    model = tune(Doubling(inputs, layers.ReLU()(inputs)))
    np.testing.assert_array_equal(model.predict(IMAGES), 2 * IMAGES)
