"""Compare two signatures in color, and in fine detail after aligning them."""

import numpy as np

SIGNATURE_SIDE = 32
ORIENTATION_COUNT = 8
ALIGNMENT_STEP_COUNT = 5
COPY_SIMILARITY = 0.99
"""Images with a higher similarity are copies, however similar their neighbors are."""

_BATCH_SIZE = 512
_MAX_CHROMA_DIFFERENCE = 10  # in uint8 units
_NOISE_FLOOR = 1.5  # Detail below this amplitude may be compression noise.
_MIN_TEXTURE = 0.15  # the minimum fraction of an image that must have detail


def compute_similarity(
    signatures: np.ndarray,
    pairs: np.ndarray,
    orientations: np.ndarray | None = None,
    step_count: int = ALIGNMENT_STEP_COUNT,
) -> np.ndarray:
    """Return the cosine similarity of each pair's aligned detail, or 0 if one image has too little.

    `pairs` is `[N, 2]` indices. Any `orientations` are applied to the first image of each pair.
    A higher `step_count` aligns larger motions.
    """
    similarity = []
    for batch in split_batches(np.arange(len(pairs))):
        first, second = signatures[pairs[batch].T]
        if orientations is not None:
            first["gray"] = orient_images(first["gray"], orientations[batch])
        similarity.append(_compare_signatures(first, second, step_count))
    return np.concatenate(similarity)


def match_chroma(first: np.ndarray, second: np.ndarray, tolerance: float = 0) -> np.ndarray:
    """Return whether each pair of color thumbnails `[N, H, W, 3]` has the same chroma.

    It may differ by `_MAX_CHROMA_DIFFERENCE`, plus the fraction `tolerance` of the lower chroma.
    """
    difference, *chromas = (
        np.abs(x - x.mean(3, keepdims=True)).mean((1, 2)).max(1)
        for x in (np.subtract(first, second, dtype=np.float32), first, second)
    )
    return difference < _MAX_CHROMA_DIFFERENCE + tolerance * np.min(chromas, 0)


def orient_images(images: np.ndarray, orientations: np.ndarray | int) -> np.ndarray:
    """Return square `images` `[N, H, W, ...]` each in one of 8 orientations. 0 is unchanged.

    The bits of an orientation select a left-right flip, an up-down flip and a transposition.
    """
    images = images.copy()
    bits = np.broadcast_to(orientations, len(images)) & np.array([[1], [2], [4]]) > 0
    images[bits[0]] = images[bits[0], :, ::-1]
    images[bits[1]] = images[bits[1], ::-1]
    images[bits[2]] = images[bits[2]].swapaxes(1, 2)
    return images


def split_batches(rows: np.ndarray) -> list[np.ndarray]:
    """Split `rows` into at least one batch, so that temporary arrays have a bounded size."""
    return np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))


def _compare_signatures(first: np.ndarray, second: np.ndarray, step_count: int) -> np.ndarray:
    """Return the cosine similarity of the fine detail, after aligning `second` to `first`."""
    fixed, moving = (x["gray"].astype(np.float32) for x in (first, second))
    warped, inside = _warp_images(moving, _estimate_motion(fixed, moving, step_count))
    fixed_detail, warped_detail = (_extract_detail(x) * inside for x in (fixed, warped))
    energies = [np.mean(x * x, (1, 2)) for x in (fixed_detail, warped_detail)]
    cosine = np.mean(fixed_detail * warped_detail, (1, 2)) / np.sqrt(
        energies[0] * energies[1] + 1e-12
    )
    return cosine * (np.minimum(*energies) > _MIN_TEXTURE)


def _extract_detail(gray: np.ndarray) -> np.ndarray:
    """Return the difference of Gaussians of `gray`, with local contrast normalization."""
    fine = _blur_images(gray, 0.6) - _blur_images(gray, 1.2)
    return fine / np.sqrt(_blur_images(fine * fine, 1.5) + _NOISE_FLOOR**2)


def _blur_images(images: np.ndarray, sigma: float, step: int = 1) -> np.ndarray:
    """Return `images` with a Gaussian blur of `sigma`, downsampled by `step`."""
    centers = np.arange(0, SIGNATURE_SIDE, step) + (step - 1) / 2
    weights = np.exp(-0.5 * ((centers[:, None] - np.arange(SIGNATURE_SIDE)) / sigma) ** 2)
    normalized = weights / weights.sum(1, keepdims=True)
    weights = np.where(weights > 1e-6, normalized, 0).astype(np.float32)
    return weights @ images @ weights.T


def _estimate_motion(fixed: np.ndarray, moving: np.ndarray, step_count: int) -> np.ndarray:
    """Return the affine motion `[N, 2, 3]` by Lucas-Kanade, in fractions of the image size."""
    downsampled = (_blur_images(x, 1.2, 2) for x in (fixed, moving))
    fixed, moving = (_standardize_images(x) for x in downsampled)
    count, side = fixed.shape[:2]
    gradients = np.stack(np.gradient(fixed, axis=(1, 2)), 1).reshape(count, 2, 1, side * side)
    jacobian = (side * gradients * _create_grid(side)).reshape(count, 6, side * side)
    solver = np.linalg.inv(jacobian @ jacobian.mT + np.eye(6, dtype=np.float32) * 1e-2) @ jacobian
    motion = np.zeros((count, 2, 3), np.float32)
    for _ in range(step_count):
        warped, inside = _warp_images(moving, motion)
        error = ((fixed - _standardize_images(warped)) * inside).reshape(count, side * side, 1)
        motion += (solver @ error).reshape(count, 2, 3)
    return motion.clip(-0.2, 0.2)


def _standardize_images(images: np.ndarray) -> np.ndarray:
    centered = images - images.mean((1, 2), keepdims=True)
    return centered / np.sqrt(np.mean(centered * centered, (1, 2), keepdims=True) + 1e-6)


def _create_grid(side: int) -> np.ndarray:
    """Return homogeneous pixel coordinates `[3, side * side]`: row and column in ±0.5, and 1."""
    grid = (np.indices((side, side)).reshape(2, -1) + 0.5) / side - 0.5
    return np.vstack([grid, np.ones(side * side)]).astype(np.float32)


def _warp_images(images: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` warped bilinearly by `motion`, and a mask of the in-bounds pixels."""
    count, side = images.shape[:2]
    grid = _create_grid(side)
    points = (grid[:2] + motion @ grid + 0.5) * side - 0.5
    clipped = points.clip(0, side - 1.001)
    inside = np.abs(points - clipped) < 0.5
    floor = clipped.astype(np.int32)
    down, right = (clipped - floor.astype(np.float32)).swapaxes(0, 1)
    corner = floor[:, 0] * side + floor[:, 1] + np.arange(count)[:, None] * side * side
    a, b, c, d = (images.ravel()[offset:].take(corner) for offset in (0, 1, side, side + 1))
    top, bottom = a + (b - a) * right, c + (d - c) * right
    warped = top + (bottom - top) * down
    return warped.reshape(images.shape), (inside[:, 0] & inside[:, 1]).reshape(images.shape)
