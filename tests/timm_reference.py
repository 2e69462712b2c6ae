"""Four of timm's networks in NumPy, as an offline reference for loading checkpoints.

Each reads a state dict with timm's names and layout, and shares no code with the package.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import save_file
from scipy.special import expit

from keras_scaled.models.weights.catalog import REVISIONS

B0 = "timm/tf_efficientnet_b0.ns_jft_in1k"
RESNET18 = "timm/resnet18.a1_in1k"
V2_S = "timm/tf_efficientnetv2_s.in21k"
MOBILENET_V3_SMALL = "timm/mobilenetv3_small_100.lamb_in1k"

# Each stage's expansion, kernel size, stride, channels and block count.
_B0_STAGES = (
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
)
_V2_S_STAGES = (
    (1, 3, 1, 24, 2),
    (4, 3, 2, 48, 4),
    (4, 3, 2, 64, 4),
    (4, 3, 2, 128, 6),
    (6, 3, 1, 160, 9),
    (6, 3, 2, 256, 15),
)
# Each block's name, kernel size and stride, and its expanded, squeezed and output channels.
_V3_SMALL_BLOCKS = (
    ("0.0", 3, 2, 16, 8, 16),
    ("1.0", 3, 2, 72, 0, 24),
    ("1.1", 3, 1, 88, 0, 24),
    ("2.0", 5, 2, 96, 24, 40),
    ("2.1", 5, 1, 240, 64, 40),
    ("2.2", 5, 1, 240, 64, 40),
    ("3.0", 5, 1, 120, 32, 48),
    ("3.1", 5, 1, 144, 40, 48),
    ("4.0", 5, 2, 288, 72, 96),
    ("4.1", 5, 1, 576, 144, 96),
    ("4.2", 5, 1, 576, 144, 96),
)


class _Layers:
    """Operations on `[batch, height, width, channels]`. They add missing tensors to `tensors`."""

    def __init__(self, tensors, is_tf):
        self.tensors = tensors
        self.gamma_scale = 1
        self.is_tf = is_tf
        self.random = np.random.default_rng(0)

    def get_tensor(self, key, shape, low, high):
        if key not in self.tensors:
            self.tensors[key] = np.float32(self.random.uniform(low, high, shape))
        return self.tensors[key]

    def extract_windows(self, x, size, stride):
        padding = [(size // 2, size // 2)] * 2
        if self.is_tf:
            totals = [max((-(-n // stride) - 1) * stride + size - n, 0) for n in x.shape[1:3]]
            padding = [(total // 2, total - total // 2) for total in totals]
        padded = np.pad(x, [(0, 0), *padding, (0, 0)])
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def convolve(self, x, name, channels, size=1, stride=1, depthwise=False):
        shape = (channels, 1 if depthwise else x.shape[-1], size, size)
        limit = (3 / np.prod(shape[1:])) ** 0.5
        kernel = self.get_tensor(f"{name}.weight", shape, -limit, limit)
        windows = self.extract_windows(x, size, stride)
        if depthwise:
            return np.einsum("nhwcij,cij->nhwc", windows, kernel[:, 0])
        return np.tensordot(windows, kernel, ((3, 4, 5), (1, 2, 3)))

    def add_bias(self, x, name):
        return x + self.get_tensor(f"{name}.bias", x.shape[-1], -0.2, 0.2)

    def normalize(self, x, name):
        """Apply batch norm, with new statistics near those of `x` so that every layer matters."""
        channels = x.shape[-1]
        self.tensors.setdefault(f"{name}.num_batches_tracked", np.array(1))
        scale = np.mean(x**2)
        mean = self.get_tensor(f"{name}.running_mean", channels, -0.1, 0.1)
        variance = self.get_tensor(f"{name}.running_var", channels, scale, 1.5 * scale)
        gamma = self.get_tensor(
            f"{name}.weight", channels, *self.gamma_scale * np.array([0.5, 1.5])
        )
        epsilon = 1e-3 if self.is_tf else 1e-5
        return self.add_bias((x - mean) / np.sqrt(variance + epsilon) * gamma, name)

    def classify(self, x, name, class_count=1000):
        weight = self.get_tensor(f"{name}.weight", (class_count, x.shape[-1]), -0.1, 0.1)
        return self.add_bias(x.mean((1, 2)) @ weight.T, name)


def _apply_swish(x):
    return x * expit(x)


def _apply_relu(x):
    return x.clip(0)


def _apply_hard_sigmoid(x):
    return (x / 6 + 0.5).clip(0, 1)


def _apply_hard_swish(x):
    return x * _apply_hard_sigmoid(x)


def _run_resnet18(tensors, x):
    layers = _Layers(tensors, is_tf=False)
    x = layers.normalize(layers.convolve(x, "conv1", 64, 7, 2), "bn1").clip(0)
    x = layers.extract_windows(x, 3, 2).max((4, 5))
    for stage, channels in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            name = f"layer{stage}.{block}"
            stride = 2 if stage > 1 and block == 0 else 1
            y = layers.convolve(x, f"{name}.conv1", channels, 3, stride)
            y = layers.normalize(y, f"{name}.bn1").clip(0)
            y = layers.normalize(layers.convolve(y, f"{name}.conv2", channels, 3), f"{name}.bn2")
            if stride > 1:
                x = layers.convolve(x, f"{name}.downsample.0", channels, 1, stride)
                x = layers.normalize(x, f"{name}.downsample.1")
            x = (x + y).clip(0)
    return layers.classify(x, "fc")


def _run_inverted_residual(layers, x, name, size, stride, widths, activations):
    """`activations` are those of the block, the squeezed channels and the gate."""
    width, squeezed_width, channels = widths
    is_expanded = width > x.shape[-1]
    norms = (f"{name}.bn{index}" for index in (1, 2, 3))
    y = x
    if is_expanded:
        y = layers.convolve(y, f"{name}.conv_pw", width)
        y = activations[0](layers.normalize(y, next(norms)))
    y = layers.convolve(y, f"{name}.conv_dw", width, size, stride, depthwise=True)
    y = activations[0](layers.normalize(y, next(norms)))
    if squeezed_width:
        gate = y.mean((1, 2), keepdims=True)
        gate_layers = ("reduce", squeezed_width, activations[1]), ("expand", width, activations[2])
        for part, count, activate in gate_layers:
            module = f"{name}.se.conv_{part}"
            gate = activate(layers.add_bias(layers.convolve(gate, module, count), module))
        y = y * gate
    y = layers.convolve(y, f"{name}.conv_pw{'l' if is_expanded else ''}", channels)
    return _add_shortcut(x, layers.normalize(y, next(norms)), stride)


def _add_shortcut(x, y, stride):
    return x + y if stride == 1 and x.shape == y.shape else y


def _run_mbconv(layers, x, name, expansion, size, stride, channels):
    widths = expansion * x.shape[-1], x.shape[-1] // 4, channels
    activations = _apply_swish, _apply_swish, expit
    return _run_inverted_residual(layers, x, name, size, stride, widths, activations)


def _run_fused_mbconv(layers, x, name, expansion, size, stride, channels):
    module = f"{name}.conv_exp" if expansion > 1 else f"{name}.conv"
    y = layers.convolve(x, module, expansion * x.shape[-1], size, stride)
    y = _apply_swish(layers.normalize(y, f"{name}.bn1"))
    if expansion > 1:
        y = layers.normalize(layers.convolve(y, f"{name}.conv_pwl", channels), f"{name}.bn2")
    return _add_shortcut(x, y, stride)


def _run_efficientnet(tensors, x, stem_width, stages, fused_stage_count, class_count):
    layers = _Layers(tensors, is_tf=True)
    x = _apply_swish(layers.normalize(layers.convolve(x, "conv_stem", stem_width, 3, 2), "bn1"))
    for stage, (expansion, size, stride, channels, block_count) in enumerate(stages):
        run_block = _run_fused_mbconv if stage < fused_stage_count else _run_mbconv
        for block in range(block_count):
            name = f"blocks.{stage}.{block}"
            # At full strength, V2's many residual blocks would amplify rounding errors.
            layers.gamma_scale = 0.3 if fused_stage_count and block else 1
            x = run_block(layers, x, name, expansion, size, 1 if block else stride, channels)
    layers.gamma_scale = 1
    x = _apply_swish(layers.normalize(layers.convolve(x, "conv_head", 1280), "bn2"))
    return layers.classify(x, "classifier", class_count)


def _run_mobilenet_v3_small(tensors, x):
    layers = _Layers(tensors, is_tf=False)
    x = _apply_hard_swish(layers.normalize(layers.convolve(x, "conv_stem", 16, 3, 2), "bn1"))
    for name, size, stride, *widths in _V3_SMALL_BLOCKS:
        activation = _apply_relu if size == 3 else _apply_hard_swish
        activations = activation, _apply_relu, _apply_hard_sigmoid
        x = _run_inverted_residual(layers, x, f"blocks.{name}", size, stride, widths, activations)
    x = layers.normalize(layers.convolve(x, "blocks.5.0.conv", 576), "blocks.5.0.bn1")
    x = layers.convolve(_apply_hard_swish(x).mean((1, 2), keepdims=True), "conv_head", 1024)
    return layers.classify(_apply_hard_swish(layers.add_bias(x, "conv_head")), "classifier")


def compute_logits(repository, tensors, pixels):
    """Return the logits of the state dict `tensors` for RGB `pixels` in 0-255."""
    if repository == V2_S:
        return _run_efficientnet(tensors, pixels / 127.5 - 1, 24, _V2_S_STAGES, 3, 21_843)
    x = (pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    if repository == B0:
        return _run_efficientnet(tensors, x, 32, _B0_STAGES, 0, 1000)
    return {RESNET18: _run_resnet18, MOBILENET_V3_SMALL: _run_mobilenet_v3_small}[repository](
        tensors, x
    )


def write_hub_cache(directory):
    """Write every network, with seeded random weights, in the layout of the hub's cache."""
    pixels = np.random.default_rng(1).uniform(0, 255, (1, 96, 96, 3))
    for repository in (B0, RESNET18, V2_S, MOBILENET_V3_SMALL):
        tensors = {}
        compute_logits(repository, tensors, pixels)
        name = f"models--{repository.replace('/', '--')}"
        snapshot = directory / name / "snapshots" / REVISIONS[repository]
        snapshot.mkdir(parents=True)
        save_file(tensors, snapshot / "model.safetensors")
