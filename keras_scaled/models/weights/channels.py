"""Input weights: pixel normalization statistics, and adaptation to another channel count."""

import numpy as np

from keras_scaled.architecture.baselines import Baseline
from keras_scaled.architecture.primitives import Merge
from keras_scaled.architecture.spec import Spec
from keras_scaled.models.weights.compatibility import LayerArrays


def compute_input_weights(
    mean: np.ndarray, std: np.ndarray, baseline: Baseline
) -> list[np.ndarray]:
    """Return the Normalization layer's weights for pixels with this `mean` and `std` in 0-255."""
    base_mean, base_std = np.array(baseline.get_pixel_statistics(len(mean)))
    return [(mean - base_mean) / base_std, (std / base_std) ** 2, np.array(0)]


def adapt_input_channels(arrays: LayerArrays, normalization: str, target: Spec) -> None:
    """Update `arrays` to take the channels of `target`, as if converted to the source's."""
    mean_offset, variance, _ = arrays[normalization]
    source_count, target_count = len(mean_offset), target.shape[2]
    if source_count == target_count:
        return
    base_mean, base_std = np.array(target.baseline.get_pixel_statistics(source_count))
    mean, std = base_mean + mean_offset * base_std, np.sqrt(variance) * base_std
    # `mix` turns the new channels into the old ones. Those after RGB or gray start unused.
    mix = np.zeros((source_count, target_count))
    old, new = (3 if channels >= 3 else 1 for channels in (source_count, target_count))
    mix[:old, :new] = np.eye(old) if old == new else 1 / new
    shared = range(old, min(source_count, target_count)) if old == new else ()
    mix[shared, shared] = 1

    def convert_statistic(values: np.ndarray) -> np.ndarray:
        used = mix.any(axis=0)
        return np.where(used, values @ mix / np.where(used, mix.sum(0), 1), values[:old].mean())

    new_mean, new_std = convert_statistic(mean), convert_statistic(std)
    arrays[normalization] = compute_input_weights(new_mean, new_std, target.baseline)
    shift = (mix @ new_mean - mean) / std * mix.any(axis=1)
    first_op = target.body_ops[0]
    branches = first_op.branches if isinstance(first_op, Merge) else [[first_op]]
    for stem, *_ in branches:
        kernel, *bias = arrays[stem.name]
        offset = np.einsum("hwso,s->o", kernel, shift)
        kernel = np.einsum("hwso,st->hwto", kernel, mix * new_std / std[:, None])
        arrays[stem.name] = [kernel, *(values + offset for values in bias)]
        if not bias:
            norm = stem.name.removesuffix("conv") + "bn"
            gamma, beta, moving_mean, moving_variance = arrays[norm]
            arrays[norm] = [gamma, beta, moving_mean - offset, moving_variance]
