"""Test accuracy and time from a few hundred photos: `finetune`, `pick` and timm's MobileNetV3.

The data is a directory with train/ and test/ class directories. Weights must be cached already.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.accuracy import fit_torch, print_accuracies, train_recipe
from benchmarks.turns import Benchmark, print_table, run_interleaved

_TIMM_SIZE, _TIMM_EPOCHS = 168, 12  # 135M MACs
_ROWS = "finetune,finetune-b0,timm,135M"


def run_pick(data: str, macs: str, unlabeled: str | None, seed: int) -> dict[str, float]:
    import keras_scaled as ks

    with tempfile.TemporaryDirectory() as directory:
        best = ks.pick(data, macs, out=directory, seed=seed, unlabeled=unlabeled).result["best"]
    return {key: best[key] for key in ("name", "macs", "teacher_weight")} | {
        "accuracy": best["test_accuracy"]
    }


def finetune_mobilenet(data: str, seed: int) -> dict[str, float]:
    """Fine-tune all of timm's MobileNetV3-Large on random crops, with AdamW and one cycle."""
    import timm
    import torch
    from torchvision import datasets, transforms

    torch.manual_seed(seed)
    size = _TIMM_SIZE, _TIMM_SIZE
    normalize = [
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
    augment = [transforms.RandomResizedCrop(size, (0.35, 1)), transforms.RandomHorizontalFlip()]
    train = datasets.ImageFolder(Path(data, "train"), transforms.Compose(augment + normalize))
    test = datasets.ImageFolder(
        Path(data, "test"), transforms.Compose([transforms.Resize(size), *normalize])
    )
    model = timm.create_model("mobilenetv3_large_100.ra_in1k", True, num_classes=len(train.classes))
    torch.nn.init.zeros_(model.classifier.weight)
    accuracy = fit_torch(
        model,
        torch.optim.AdamW(model.parameters(), weight_decay=0.02, fused=True),
        1e-3,
        torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        torch.utils.data.DataLoader(train, 32, shuffle=True, drop_last=True),
        torch.utils.data.DataLoader(test, 32),
        _TIMM_EPOCHS,
    )
    return {"accuracy": accuracy}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True)
    parser.add_argument("--unlabeled", help="a directory of more photos, for pick")
    parser.add_argument("--rows", default=_ROWS, help="recipes, timm, and pick's limits on MACs")


def run_suite(arguments: argparse.Namespace) -> None:
    job = {"data": arguments.data}

    def create_benchmark(row: str) -> Benchmark:
        if row == "timm":
            return Benchmark(row, finetune_mobilenet, job, "memory", arguments.peer_python)
        if row[0].isdigit():
            limits = {"macs": row, "unlabeled": arguments.unlabeled}
            return Benchmark(f"pick --macs={row}", run_pick, job | limits, tuned=True)
        return Benchmark(row, train_recipe, job | {"recipe": row}, tuned=True)

    benchmarks = list(map(create_benchmark, arguments.rows.split(",")))
    results = run_interleaved(benchmarks, arguments.rounds, seeded=True)
    print_table("budget", results, "wall_seconds", [benchmarks[0].label])
    print_accuracies(results)
