"""Create the tf.distribute strategy. Requested hardware that is unavailable is an error."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import tensorflow as tf

from keras_scaled.errors import InputError, TrainingError
from keras_scaled.messages import warn
from keras_scaled.models.backend import check_tensorflow_backend
from keras_scaled.recipe.schema import Recipe
from keras_scaled.training.cluster import Cluster

# The NVIDIA driver's files on Linux, and on Windows under WSL.
_GPU_FILES = (("/dev", "nvidia[0-9]*"), ("/usr/lib/wsl/lib", "libcuda.so*"))
_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
_PEER_ERROR_PATTERN = re.compile(
    "(?i)collective ops is aborted|coordination ?service|grpc|heartbeat"
)


class OutOfMemory(TrainingError):
    pass


def create_strategy(recipe: Recipe, cluster: Cluster) -> tf.distribute.Strategy:
    """Return the recipe's strategy, and check that its other settings are compatible with it."""
    check_tensorflow_backend()
    strategy = _select_strategy(recipe, cluster)
    if not isinstance(strategy, tf.distribute.TPUStrategy) and (notice := diagnose_unusable_gpu()):
        warn("%s So this trains on the CPU.", notice)
    replicas = strategy.num_replicas_in_sync
    if recipe.batch_size % (replicas * recipe.accumulate):
        raise InputError(
            f"batch_size = {recipe.batch_size} cannot be shared equally: make it a multiple of "
            f"{replicas * recipe.accumulate}, the {replicas} replicas times accumulate."
        )
    on_tpu = isinstance(strategy, tf.distribute.TPUStrategy)
    if recipe.xla and recipe.sync_norm and replicas > 1 and not on_tpu:
        raise InputError("sync_norm cannot be compiled across GPUs or hosts: pass --set=xla=false.")
    return strategy


def diagnose_unusable_gpu() -> str:
    """Return advice if this machine has an NVIDIA GPU that TensorFlow cannot use, or else ""."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(any(Path(directory).glob(pattern)) for directory, pattern in _GPU_FILES)
    if is_hidden or not has_driver or tf.config.list_physical_devices("GPU"):
        return ""
    if tf.test.is_built_with_cuda() and find_spec("nvidia") and find_spec("nvidia.cudnn"):
        remedy = "Check the driver with nvidia-smi, and see TensorFlow's reason with --verbose."
    else:
        remedy = 'It needs CUDA\'s libraries: pip install ".[cuda]"'
    return f"This machine has an NVIDIA GPU that TensorFlow cannot use. {remedy}"


def is_remote(strategy: tf.distribute.Strategy) -> bool:
    """Return whether the replicas are in another process, as those of a TPU node are."""
    if strategy is tf.distribute.get_strategy():
        return False
    job = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).job
    is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return job not in (None, "localhost") and not is_multi_worker


def describe_strategy(strategy: tf.distribute.Strategy) -> str:
    """Return text such as "MirroredStrategy on 2 x GPU"."""
    if strategy is tf.distribute.get_strategy():
        device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        return f"the default strategy on one {device}"
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type
    is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    name = "MultiWorkerMirroredStrategy" if is_multi_worker else type(strategy).__name__
    return f"{name.removesuffix('V2')} on {strategy.num_replicas_in_sync} x {device}"


@functools.cache
def join_cluster() -> tf.distribute.MultiWorkerMirroredStrategy:
    """Wait for the other workers. A process can join only once."""
    try:
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise InputError(
            f"Workers must join before TensorFlow runs anything, so train first. ({error})"
        ) from None


@contextmanager
def translate_device_errors(cluster: Cluster) -> Iterator[None]:
    """Raise `TrainingError` in place of an out-of-memory error or the loss of a worker."""
    try:
        yield
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        # TensorFlow raises the same error for a full disk.
        if not isinstance(error, MemoryError) and not re.search("OOM|[Mm]emory", error.message):
            raise
        raise OutOfMemory(
            "Training ran out of memory. Lower batch_size or image_size, or raise accumulate."
        ) from error
    # The other workers fail inside whichever collective op was waiting for the lost one.
    except tf.errors.OpError as error:
        if cluster.worker_count == 1 or not (
            isinstance(error, _CONNECTION_ERRORS) or _PEER_ERROR_PATTERN.search(error.message)
        ):
            raise
        raise TrainingError(
            "Lost contact with another worker. Start all of them again to resume."
        ) from error


def _select_strategy(recipe: Recipe, cluster: Cluster) -> tf.distribute.Strategy:
    if cluster.worker_count > 1:
        return join_cluster()
    tpu = recipe.tpu or os.environ.get("TPU_NAME")
    if recipe.strategy == "tpu" or (recipe.strategy == "auto" and tpu):
        return _create_tpu_strategy(tpu)
    gpus = tf.config.list_logical_devices("GPU")
    if recipe.strategy == "default" or (recipe.strategy == "auto" and len(gpus) < 2):
        return tf.distribute.get_strategy()
    # There are several CPU devices only if the program has configured logical devices.
    cpus = tf.config.list_logical_devices("CPU")
    if not gpus and len(cpus) < 2:
        remedy = "To train on the CPU, use the recipe without -gpu, or pass --set=strategy=auto."
        reason = diagnose_unusable_gpu() or "TensorFlow finds none."
        raise InputError(f'strategy = "mirrored" needs a GPU. {reason}\n{remedy}')
    return tf.distribute.MirroredStrategy([device.name for device in gpus or cpus])


def _create_tpu_strategy(name: str | None) -> tf.distribute.TPUStrategy:
    # Without a name, the resolver would query a cloud metadata server.
    if not name and not tf.config.list_physical_devices("TPU"):
        raise InputError(
            'strategy = "tpu" needs a TPU, and TensorFlow finds none on this machine. On a TPU VM, '
            "install tensorflow-tpu in its place. Or name one with --set=tpu=NAME or TPU_NAME."
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name or "local")
        # Reading images, reports and exports must stay on this machine.
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except Exception as error:  # Google's clients raise their own errors, and urllib's.
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, ImportError) or "cloud-tpu-client" in reason:
            reason = 'finding it by name needs an extra: pip install ".[tpu]"'
        raise InputError(
            f"Cannot use the TPU '{name or 'local'}': {reason}\nOn a TPU VM, pass --set=tpu=local. "
            "From elsewhere, give its name and have credentials, or give grpc://ADDRESS:8470."
        ) from None
