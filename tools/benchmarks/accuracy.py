"""Time to accuracy, from the start of the process until test accuracy is known.

`finetune-b0` takes a directory with train/ and test/ class directories, and its peer is timm.
`fashion-mnist` takes a directory of IDX files, and its peer is a ResNet-20 in PyTorch. Weights must
be cached already.
"""

import argparse
import gzip
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.turns import Benchmark, Results, print_table, run_interleaved

EPOCHS = 4
_CHECKPOINT = "tf_efficientnet_b0.ns_jft_in1k"


def train_recipe(recipe: str, data: str, seed: int) -> dict[str, float]:
    """Train `recipe`, and return its test accuracy and its seconds, including imports."""
    start = time.monotonic()
    import keras_scaled as ks

    train = ks.train  # triggers the lazy imports
    import_seconds = time.monotonic() - start
    with tempfile.TemporaryDirectory() as directory:
        run = train(recipe, data=data, out=directory, seed=seed)
    return {"accuracy": run.test_accuracy, "seconds": import_seconds + run.seconds}


def fit_torch(
    model: Any,
    optimizer: Any,
    max_lr: float,
    loss: Any,
    train: Any,
    test: Iterable,
    epochs: int = EPOCHS,
) -> float:
    """Train a PyTorch `model` with a one-cycle schedule, and return its accuracy on `test`."""
    import torch

    layout = torch.channels_last
    model = model.to(memory_format=layout).train()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr, epochs * len(train))
    for _ in range(epochs):
        for x, y in train:
            optimizer.zero_grad()
            loss(model(x.contiguous(memory_format=layout)), y).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.inference_mode():
        correct = [model(x.contiguous(memory_format=layout)).argmax(1) == y for x, y in test]
    return torch.cat(correct).float().mean().item()


def _make_loader(images: Any, labels: Any, batch: int, shuffle: bool) -> Any:
    """Return a `DataLoader` that indexes in-memory tensors one batch at a time."""
    from torch.utils import data

    examples = data.TensorDataset(images, labels)
    order = data.RandomSampler(examples) if shuffle else data.SequentialSampler(examples)
    return data.DataLoader(examples, None, sampler=data.BatchSampler(order, batch, shuffle))


def finetune_timm(data: str, seed: int) -> dict[str, float]:
    """Fine-tune all of Noisy Student B0 at 224 px under a zero-initialized head. Decode once."""
    start = time.monotonic()
    import timm
    import torch
    import torchvision

    torch.manual_seed(seed)
    datasets = [torchvision.datasets.ImageFolder(Path(data, name)) for name in ("train", "test")]
    class_count = len(datasets[0].classes)
    model = timm.create_model(_CHECKPOINT, pretrained=True, num_classes=class_count)
    for weight in model.classifier.parameters():
        torch.nn.init.zeros_(weight)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [torch.stack([transform(x) for x, _ in split]) for split in datasets]
    train = _make_loader(images[0], torch.tensor(datasets[0].targets), 16, shuffle=True)
    test = _make_loader(images[1], torch.tensor(datasets[1].targets), 16, shuffle=False)
    optimizer = torch.optim.AdamW(model.parameters())
    accuracy = fit_torch(model, optimizer, 5e-4, torch.nn.CrossEntropyLoss(), train, test)
    return {"accuracy": accuracy, "seconds": time.monotonic() - start}


def train_torch_resnet20(data: str, seed: int) -> dict[str, float]:
    """Train with Nesterov SGD at batch size 128, with label smoothing and no augmentation."""
    start = time.monotonic()
    import torch
    from torch import nn

    def read_idx(name: str, header: int) -> Any:
        content = bytearray(gzip.decompress(Path(data, f"{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8)[header:]

    def load_split(name: str) -> Any:
        images = read_idx(f"{name}-images-idx3", 16).reshape(-1, 1, 28, 28) / 255
        labels = read_idx(f"{name}-labels-idx1", 8).long()
        return _make_loader((images - 0.286) / 0.353, labels, 128, name == "train")

    def make_conv(width_in: int, width: int, kernel: int, stride: int) -> nn.Module:
        layer = nn.Conv2d(width_in, width, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(width))

    class Block(nn.Module):
        def __init__(self, width_in: int, width: int) -> None:
            super().__init__()
            stride = width // width_in
            first, second = make_conv(width_in, width, 3, stride), make_conv(width, width, 3, 1)
            self.branch = nn.Sequential(first, nn.ReLU(inplace=True), second)
            self.shortcut = nn.Identity() if stride == 1 else make_conv(width_in, width, 1, stride)

        def forward(self, x: Any) -> Any:
            return (self.branch(x) + self.shortcut(x)).relu_()

    torch.manual_seed(seed)
    widths = [16] * 4 + [32] * 3 + [64] * 3
    model = nn.Sequential(
        make_conv(1, 16, 3, 1),
        nn.ReLU(inplace=True),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    accuracy = fit_torch(model, optimizer, 0.15, loss, load_split("train"), load_split("t10k"))
    return {"accuracy": accuracy, "seconds": time.monotonic() - start}


PEERS = {"finetune-b0": ("timm", finetune_timm), "fashion-mnist": ("PyTorch", train_torch_resnet20)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", choices=PEERS)
    parser.add_argument("--data", required=True)


def run_suite(arguments: argparse.Namespace) -> None:
    label, peer = PEERS[arguments.recipe]
    job = {"data": arguments.data}
    benchmarks = [
        Benchmark("keras_scaled", train_recipe, job | {"recipe": arguments.recipe}, tuned=True),
        Benchmark(label, peer, job, python=arguments.peer_python),
        Benchmark(f"tuned {label}", peer, job, "memory", arguments.peer_python),
    ]
    results = run_interleaved(benchmarks, arguments.rounds, seeded=True)
    # Until the process ends, a run also writes its model, report and SavedModel.
    for key in ("seconds", "wall_seconds"):
        print_table(arguments.recipe, results, key, ["keras_scaled"])
    print_accuracies(results)


def print_accuracies(results: Results) -> None:
    for name, rounds in results.items():
        accuracies = [result["accuracy"] for result in rounds]
        per_round = ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)
        print(f"{name}: test accuracy {statistics.mean(accuracies):.2%} ({per_round})")
