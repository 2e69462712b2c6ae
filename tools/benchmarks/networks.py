"""The networks that are timed, and how each framework builds them."""

from dataclasses import dataclass, field, replace
from typing import Any

from keras_scaled.architecture.anynet import sample_anynet
from keras_scaled.architecture.spec import Spec


@dataclass(frozen=True)
class Network:
    """A network to time. Without an `application` or `timm` name, that peer runs its layers."""

    family: str
    size: int
    options: dict[str, Any] = field(default_factory=dict)
    application: str | None = None
    timm: str | None = None

    @property
    def spec(self):
        return Spec(self.family, input_shape=(self.size, self.size, 3), **self.options)

    @property
    def footnote_mark(self):
        return "" if self.application else " †"

    @property
    def classes(self):
        return self.spec.baseline.classes

    def build_keras(self, use_package, **options):
        """Build this package's model if `use_package`, or else the stock Keras equivalent."""
        import keras

        from keras_scaled.models.applications import build_from_spec

        if self.application and not use_package:
            build = getattr(keras.applications, self.application)
            return build(weights=None, input_shape=self.spec.shape, **options)
        model = build_from_spec(replace(self.spec, **options))
        # A clone has stock kernels.
        return model if use_package else keras.models.clone_model(model)

    def build_torch(self):
        """Build the PyTorch equivalent, and check its parameter count."""
        import torch

        if self.timm:
            import timm

            drops = {"drop_rate": 0.2, "drop_path_rate": 0.2} if "efficient" in self.timm else {}
            model = timm.create_model(self.timm, **drops)
        else:
            from benchmarks.twin import build_torch_model

            model = build_torch_model(self.spec)
        if sum(p.numel() for p in model.parameters()) != self.spec.cost.params:
            raise SystemExit(f"PyTorch built a different network for {self}.")
        return model.to(memory_format=torch.channels_last)


def _make_efficientnet(row, size):
    names = f"EfficientNetB{row}", f"efficientnet_b{row}"
    return Network("efficientnet", size, {"phi": row}, *names)


_SMALL = {"small_images": True, "classes": 10}
(_SMALL_ANYNET,) = sample_anynet(1, (18e6, 20e6), max_depth=4, max_width=256, **_SMALL)
_ANYNETS = sample_anynet(3)

NETWORKS = {
    "B0": _make_efficientnet(0, 224),
    "B0 at 131 px": _make_efficientnet(0, 131),
    "B2": _make_efficientnet(2, 260),
    "B4 at 331 px": _make_efficientnet(4, 331),
    "phi -2.5 at 97 px": Network("efficientnet", 97, {"phi": -2.5}),
    "ResNet-20": Network("resnet", 32, {"depth": 20}),
    "ResNet-50": Network("resnet", 224, {"depth": 50}, "ResNet50", "resnet50"),
    "MobileNetV1 at 96 px": Network(
        "mobilenet", 96, {"version": 1}, "MobileNet", "mobilenetv1_100"
    ),
    "MobileNetV2": Network("mobilenet", 224, {"version": 2}, "MobileNetV2", "mobilenetv2_100"),
    "NiN": Network("nin", 32),
    "NiN, ImageNet": Network("nin", 224, {"variant": "imagenet"}),
    "AnyNet at 32 px": Network("anynet", 32, {"stages": _SMALL_ANYNET, **_SMALL}),
    **{f"AnyNet {n}": Network("anynet", 224, {"stages": x}) for n, x in enumerate(_ANYNETS, 1)},
}
