"""Build a spec in PyTorch, for the networks that timm does not have."""

from functools import partial, reduce

import torch
from torch import nn

from keras_scaled.architecture import primitives as p

_ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "swish": nn.SiLU, "silu": nn.SiLU}
_MERGES = {"add": torch.add, "multiply": torch.mul, "maximum": torch.maximum}


class _Merge(nn.Module):
    def __init__(self, mode, branches):
        super().__init__()
        self.merge = _MERGES[mode]
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return reduce(self.merge, [branch(x) for branch in self.branches])


class _DropPath(nn.Dropout):
    def forward(self, x):
        return x * super().forward(x.new_ones(len(x), 1, 1, 1))


def build_torch_model(spec):
    """Return the PyTorch model of `spec`. It outputs logits, as timm's models do."""
    return _build_ops(spec.ops, spec.shape[2])[0]


def _build_ops(ops, width):
    """Return the modules of `ops` for `width` input channels, and their output width."""
    modules = nn.Sequential()
    for op in ops:
        match op:
            case p.Merge():
                branches, widths = zip(*(_build_ops(b, width) for b in op.branches), strict=True)
                modules.append(_Merge(op.mode, branches))
                width = widths[0]
            case p.Conv():
                groups = width if op.depthwise else op.groups
                conv = partial(nn.Conv2d, groups=groups, bias=op.bias is not None)
                modules.append(conv(width, op.width, op.kernel, op.stride, op.kernel // 2))
                modules.extend(_build_activation(op.activation))
                width = op.width
            case p.Dense():
                modules.extend([nn.Flatten(), nn.Linear(width, op.width)])
                width = op.width
            case p.BatchNorm():
                modules.append(nn.BatchNorm2d(width))
            case p.Activation():
                modules.extend(_build_activation(op.function))
            case p.MaxPool():
                modules.append(nn.MaxPool2d(op.kernel, op.stride, op.kernel // 2))
            case p.GlobalPool():
                modules.extend([nn.AdaptiveAvgPool2d(1), *[nn.Flatten()] * (not op.keepdims)])
            case p.Dropout():
                modules.append((_DropPath if op.drops_whole_sample else nn.Dropout)(op.rate))
            case _:
                raise NotImplementedError(op)
    return modules, width


def _build_activation(name):
    if name in (None, "softmax"):
        return []
    return [nn.Sigmoid() if name == "sigmoid" else _ACTIVATIONS[name](inplace=True)]
