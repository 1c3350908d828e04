"""Finding re-encoded and resized copies: pHash proposes candidates, and thumbnails verify them."""

from collections.abc import Iterable
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from weatherproof.data.pixels import Pixels

HASH_BITS = 64
THUMBNAIL_SIZE = 16
PERMUTATION_COUNT = 32
WINDOW_SIZE = 8  # adjacent hashes that are examined in each sorted order
CANDIDATE_COUNT = 8  # nearest hashes whose thumbnails are compared
BATCH_SIZE = 2048  # queries; bounds the memory for their candidates
MAX_RMS_ERROR = 5  # between the thumbnails of a copy and its original, in grey levels
MAX_CONTRAST_RATIO = 1 / 4  # of that error to the standard deviation of the copy's thumbnail
MAX_NEIGHBOUR_RATIO = 1 / 3  # of that error to the error of the third-nearest candidate


class Signatures(NamedTuple):
    hashes: np.ndarray  # (count,), uint64
    thumbnails: np.ndarray  # (count, THUMBNAIL_SIZE**2), uint8 luminance


def compute_signatures(sets: Iterable[Pixels]) -> Signatures:
    """Return the signatures of all images of `sets`, in order, reading one image at a time."""
    hashes, thumbnails = bytearray(), bytearray()
    for images in sets:
        for index in range(len(images)):
            image = Image.fromarray(images[index]).convert("L")
            hashes += np.packbits(imagehash.phash(image).hash).tobytes()
            thumbnails += image.resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR).tobytes()
    pixels = np.frombuffer(thumbnails, np.uint8).reshape(-1, THUMBNAIL_SIZE**2)
    return Signatures(np.frombuffer(hashes, np.uint64), pixels)


def find_originals(queries: Signatures, references: Signatures) -> np.ndarray:
    """Return for each query the index of the reference that it is a copy of, or -1.

    A copy must be close to its original, and much closer to it than to the other candidates (the
    ratio test of Lowe, 2004). The ratio keeps the frames of a fixed camera, which are all close,
    from matching. Time is O(n log n) in the number of images.
    """
    originals = np.full(len(queries.hashes), -1)
    if not (len(references.hashes) and len(originals)):
        return originals
    rows = references.thumbnails.view(f"V{THUMBNAIL_SIZE**2}").ravel()
    distinct = np.unique(rows, return_index=True)[1]  # or identical references fail the ratio test
    nearest = distinct[_find_nearest_hashes(queries.hashes, references.hashes[distinct])]
    for start in range(0, len(originals), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        thumbnails, candidates = queries.thumbnails[batch].astype(np.float32), nearest[batch]
        differences = references.thumbnails[candidates] - thumbnails[:, None]
        errors = np.sqrt(np.square(differences).mean(2))
        max_errors = np.minimum(MAX_RMS_ERROR, MAX_CONTRAST_RATIO * thumbnails.std(1))
        if errors.shape[1] > 2:
            max_errors = np.minimum(max_errors, MAX_NEIGHBOUR_RATIO * np.sort(errors, 1)[:, 2])
        best = candidates[np.arange(len(candidates)), errors.argmin(1)]
        originals[batch] = np.where(errors.min(1) < max_errors, best, -1)
    return originals


def _find_nearest_hashes(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return (queries, at most CANDIDATE_COUNT) distinct indices of references at a small Hamming
    distance. Close hashes are adjacent when sorted under some bit permutation (Charikar, 2002)."""
    count, generator = len(references), np.random.default_rng(0)
    window = np.arange(min(WINDOW_SIZE, count))
    nearest = np.empty((len(queries), 0), int)
    for _ in range(PERMUTATION_COUNT):
        permutation = generator.permutation(HASH_BITS)
        keys = _permute_bits(references, permutation)
        order = np.argsort(keys, kind="stable")
        positions = np.searchsorted(keys[order], _permute_bits(queries, permutation))
        starts = np.clip(positions - len(window) // 2, 0, count - len(window))
        candidates = np.sort(np.hstack([nearest, order[starts[:, None] + window]]), 1)
        distances = np.bitwise_count(references[candidates] ^ queries[:, None])
        distances[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = HASH_BITS + 1  # repeats
        ranking = np.argsort(distances, 1, kind="stable")[:, : min(CANDIDATE_COUNT, len(window))]
        nearest = np.take_along_axis(candidates, ranking, 1)
    return nearest


def _permute_bits(hashes: np.ndarray, permutation: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.ascontiguousarray(hashes).view(np.uint8)).reshape(-1, HASH_BITS)
    return np.packbits(bits[:, permutation].ravel()).view(np.uint64)
