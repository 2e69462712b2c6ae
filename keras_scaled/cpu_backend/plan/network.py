"""The intermediate representation: a graph of the few operations that the kernels implement.

External tensors are identified by their index in the operation's inputs. Only the channel counts
are static.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from keras_scaled.cpu_backend.instructions import Activation, Opcode

Padding = tuple[tuple[int, int], tuple[int, int]]
NO_PADDING: Padding = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    size: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (1, 1)
    padding: Literal["same"] | Padding = NO_PADDING

    def count_outputs(self, axis: int, length: int) -> int:
        """Return the output size along `axis` for an input of size `length`."""
        if self.padding == "same":
            return -(-length // self.strides[axis])
        return (length + sum(self.padding[axis]) - self.size[axis]) // self.strides[axis] + 1


@dataclass(frozen=True)
class Affine:
    """A per-channel affine transform: batch normalization, a bias or a rescaling."""

    gamma: int | None = None
    beta: int | None = None
    mean: int | None = None
    variance: int | None = None
    epsilon: float = 0
    is_training: bool = False  # as batch normalization does in training


@dataclass(eq=False)
class Node:
    """A feature map that is stored in memory. If `opcode` is None, it is the input `tensor`."""

    opcode: Opcode | None
    channels: int
    sources: tuple["View", ...] = ()
    tensor: int | None = None  # for a convolution, its kernel
    window: Window = Window()
    groups: int = 1
    affine: Affine | None = None
    is_copy: bool = False  # see `instructions.Instruction`

    @property
    def parents(self) -> list["Node"]:
        return [node for view in self.sources for node in (view.node, view.gate) if node]

    @property
    def is_training(self) -> bool:
        return bool(self.affine and self.affine.is_training)


@dataclass(frozen=True)
class View:
    """A node with its affine transform, an activation, a gate and zero padding applied lazily."""

    node: Node
    activation: Activation = Activation.LINEAR
    gate: Node | None = None
    padding: Padding = NO_PADDING


Network = Sequence[Node]
"""Nodes in topological order. The last one is the output."""


def infer_sizes(network: Network, shapes: Sequence[Sequence[Any]]) -> dict[Node, tuple[Any, ...]]:
    """Return each node's height and width for inputs of `shapes`. Either may be None."""
    sizes: dict[Node, tuple[Any, ...]] = {}
    for node in network:
        if node.opcode is None:
            sizes[node] = tuple(shapes[node.tensor or 0][1:3])
        elif node.opcode == Opcode.AVG_POOL:
            sizes[node] = 1, 1
        else:
            lengths = enumerate(sizes[node.sources[0].node])
            sizes[node] = tuple(n and node.window.count_outputs(axis, n) for axis, n in lengths)
        if any(n is not None and n < 1 for n in sizes[node]):
            raise ValueError("The images are too small for this network: no pixel is left.")
    return sizes
