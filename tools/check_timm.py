"""Compare this package's pretrained models with timm's.

    python tools/check_timm.py --peer=PYTHON --photos=DIRECTORY [timm/NAME ...]

PYTHON is an interpreter that has timm. Each NAME is downloaded and run on photos from DIRECTORY.
Every other network in the catalog is compared on random weights, and so are all entries' settings.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

TOLERANCE = 1e-3
PHOTO_COUNT = 8
RANDOM_SIZE = 70  # halves to odd and to even sizes, which "same" padding treats differently


def load_photos(directory: Path, size: int) -> np.ndarray:
    """Return `PHOTO_COUNT` photos from `directory`, cropped and resized to `size`."""
    files = sorted(directory.rglob("*.jpg"))
    sample = files[:: max(1, len(files) // PHOTO_COUNT)][:PHOTO_COUNT]
    return np.stack([ImageOps.fit(Image.open(f).convert("RGB"), (size, size)) for f in sample])


def run_timm(work_dir: Path) -> None:
    """Write timm's settings, logits and random weights. This runs in the peer's interpreter."""
    import timm
    import torch
    from safetensors.torch import save_file

    names, jobs = json.loads((work_dir / "jobs.json").read_text())
    settings = {}
    for name in names:
        cfg = timm.get_pretrained_cfg(name.removeprefix("timm/"))
        size = cfg.input_size[1]
        preprocessing = [size, cfg.crop_pct, cfg.mean, cfg.std]
        settings[name] = [cfg.hf_hub_id, *preprocessing, cfg.num_classes, cfg.license]
    (work_dir / "settings.json").write_text(json.dumps(settings))
    torch.set_grad_enabled(False)
    for index, (name, is_pretrained) in enumerate(jobs):
        torch.manual_seed(index)
        model = timm.create_model(name.removeprefix("timm/"), pretrained=is_pretrained)
        mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
        pixels = torch.from_numpy(np.load(work_dir / f"{index}.pixels.npy"))
        x = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
        if not is_pretrained:
            randomize_weights(model, x)
            save_file(model.state_dict(), work_dir / f"{index}.safetensors")
        np.save(work_dir / f"{index}.logits.npy", model.eval()(x).numpy())


def randomize_weights(model, x) -> None:
    """Randomize biases, scales and statistics, whose initial 0s and 1s would hide a mismatch."""
    import torch

    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.uniform_(0.2, 0.6)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    model.train()(x)
    for norm in norms:
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(1, 1.2)


def compute_logits(checkpoint, pixels: np.ndarray, tensors: Path | None) -> np.ndarray:
    """Return this package's logits, with the state dict in the file `tensors` if there is one."""
    from dataclasses import replace
    from unittest import mock

    from keras_scaled.models.applications import build_from_spec
    from keras_scaled.models.weights import timm as reader

    # Random weights replace the download, and then take the same code path.
    download = (lambda _: tensors) if tensors else reader.fetch_checkpoint
    spec = replace(checkpoint.spec, input_shape=pixels.shape[1:], classifier_activation=None)
    with mock.patch.object(reader, "fetch_checkpoint", download):
        model = build_from_spec(spec, checkpoint.name)
    return np.asarray(model(pixels.astype("float32")))


def compare_with_timm(peer: str, directory: Path, names: list[str], work_dir: Path) -> bool:
    """Print how each network's logits differ from timm's, and return whether all match."""
    from keras_scaled import pretrained_weights

    catalog = pretrained_weights()
    by_network = {name.split(".")[0]: name for name in (*reversed(catalog), *names)}
    jobs = [(name, name in names) for name in dict.fromkeys((*names, *by_network.values()))]
    for index, (name, pretrained) in enumerate(jobs):
        size = catalog[name].resolution if pretrained else RANDOM_SIZE
        np.save(work_dir / f"{index}.pixels.npy", load_photos(directory, size))
    (work_dir / "jobs.json").write_text(json.dumps([list(catalog), jobs]))
    subprocess.run([peer, __file__, f"--work={work_dir}"], check=True)

    timm_settings = json.loads((work_dir / "settings.json").read_text())
    failed = [
        name
        for name, c in catalog.items()
        if timm_settings[name]
        != [name, c.resolution, c.crop, list(c.mean), list(c.std), c.classes, c.licence]
    ]
    print(f"Settings of {len(catalog)} checkpoints; differing from timm's: {failed or 'none'}")
    print(f"{'checkpoint':44} {'weights':8} largest difference   range between photos")
    for index, (name, pretrained) in enumerate(jobs):
        pixels, expected = (np.load(work_dir / f"{index}.{x}.npy") for x in ("pixels", "logits"))
        tensors = None if pretrained else work_dir / f"{index}.safetensors"
        error = np.abs(compute_logits(catalog[name], pixels, tensors) - expected).max()
        logit_range = np.ptp(expected, axis=0).max()
        print(f"{name:44} {'real' if pretrained else 'random':8} {error:18.1e} {logit_range:23.3f}")
        # If the logits barely depend on the photo, a bug in an early layer causes a small error.
        if not error < TOLERANCE * min(1, logit_range):
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "All match.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="checkpoints to compare with their real weights")
    parser.add_argument("--peer", default=sys.executable, help="a Python that has timm")
    parser.add_argument("--photos", type=Path, help="a directory of .jpg files")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        run_timm(flags.work)
    elif flags.photos is None:
        parser.error("--photos is required")
    else:
        with tempfile.TemporaryDirectory() as work_dir:
            sys.exit(not compare_with_timm(flags.peer, flags.photos, flags.names, Path(work_dir)))


if __name__ == "__main__":
    main()
