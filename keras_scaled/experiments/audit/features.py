"""Extract features from images with a pretrained network."""

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.architecture.spec import Spec
from keras_scaled.data.batches import evaluation_batches
from keras_scaled.data.records import Split
from keras_scaled.messages import create_progress_bar
from keras_scaled.models.applications import build_from_spec
from keras_scaled.models.patching import fast_function
from keras_scaled.models.weights.loading import read_weights
from keras_scaled.training.model import use_policy_and_seed

_BATCH_SIZE = 16


def build_feature_extractor(image_size: int) -> keras.Model:
    """Return an ImageNet-pretrained EfficientNet-B0 with average pooling in place of its head."""
    spec = Spec(input_shape=(image_size, image_size, 3), include_top=False, pooling="avg")
    with use_policy_and_seed("float32", 0):
        return build_from_spec(spec, read_weights("imagenet", spec))


def extract_features(model: keras.Model, split: Split) -> np.ndarray:
    """Return the output of `model` for each image of `split`, in the split's order."""
    forward = fast_function(lambda images: model(images, training=False), autograph=False)
    features = np.empty((len(split), model.output_shape[-1]), np.float32)
    with create_progress_bar() as bar:
        batches = evaluation_batches(split, batch_size=_BATCH_SIZE)
        for images, _, index in bar.track(batches, description="Looking at images"):
            rows = tf.boolean_mask(index, index >= 0).numpy()
            features[rows] = forward(images)[: len(rows)]
    return features
