"""The convolution Y = A^T [(G g G^T) * (B^T d B)] A and its weight gradient, as matrix products.

Feature maps are float32 (batch, channels, height, width), and weights (out, in, 3, 3), on the CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

B_TRANSPOSED = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
G = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
A = torch.tensor(
    [[1.0, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
)
# A Kronecker product applies a matrix to both sides of a flattened tile.
INPUT_TRANSFORM = torch.kron(B_TRANSPOSED, B_TRANSPOSED)  # (36, 36)
WEIGHT_TRANSFORM = torch.kron(G, G) / 24**2  # (36, 9)
GRADIENT_TRANSFORM = torch.kron(A, A)  # (36, 16); its transpose is the output transform
TILES_PER_THREAD = 256  # in a chunk of a batch, whose intermediate values then stay in cache


def pack_weights(weights: Tensor) -> Tensor:
    """Return G g G^T as (36, in, out), which `convolve` takes."""
    taps = weights.permute(2, 3, 1, 0)
    return (WEIGHT_TRANSFORM @ taps.reshape(9, -1)).view(36, *taps.shape[2:])


def pack_adjoint_weights(weights: Tensor) -> Tensor:
    """Pack the weights that map an output's gradient to the input's, at padding 2 - padding."""
    return pack_weights(weights.flip(2, 3).transpose(0, 1))


def convolve(features: Tensor, packed_weights: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Return `conv2d(features, weights, bias, padding=padding)` in channels-last layout."""
    height, width = (side + 2 * padding - 2 for side in features.shape[2:])
    products = torch.bmm(_transform_tiles(INPUT_TRANSFORM, features, 6, padding), packed_weights)
    tiles = GRADIENT_TRANSFORM.T @ products.flatten(1)
    tiles = tiles.view(4, 4, len(features), (height + 3) // 4, (width + 3) // 4, -1)
    maps = tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)[:, :height, :width]
    return (maps if bias is None else maps + bias).contiguous().permute(0, 3, 1, 2)


def choose_chunk_size(features: Tensor) -> int:
    """Return how many images of `features` to transform at once, equally many for each thread."""
    return torch.get_num_threads() * max(1, 16 * TILES_PER_THREAD // features.shape[2:].numel())


def compute_weight_gradient(features: Tensor, output_gradient: Tensor, padding: int) -> Tensor:
    """Return the gradient of the weights, given the convolution's input and output gradient."""
    channel_counts = features.shape[1], output_gradient.shape[1]
    chunk_size = choose_chunk_size(features)
    sums = features.new_zeros(36, *channel_counts)
    for inputs, gradient in zip(
        features.split(chunk_size), output_gradient.split(chunk_size), strict=True
    ):
        input_tiles = _transform_tiles(INPUT_TRANSFORM, inputs, 6, padding)
        sums.baddbmm_(input_tiles.mT, _transform_tiles(GRADIENT_TRANSFORM, gradient, 4, 0))
    return unpack_weight_gradient(sums)


def unpack_weight_gradient(gradient: Tensor) -> Tensor:
    """The adjoint of `pack_weights`: map a (36, in, out) `gradient` to (out, in, 3, 3)."""
    taps = WEIGHT_TRANSFORM.T @ gradient.flatten(1)
    return taps.view(3, 3, *gradient.shape[1:]).permute(3, 2, 0, 1)


def _transform_tiles(transform: Tensor, features: Tensor, tile_size: int, padding: int) -> Tensor:
    """Apply `transform` to the tiles of `features` at stride 4. Return (36, tiles, channels)."""
    maps = features.permute(0, 2, 3, 1)
    bottom, right = (padding + (tile_size - side - 2 * padding) % 4 for side in maps.shape[1:3])
    if bottom or right:
        maps = F.pad(maps, (0, 0, padding, right, padding, bottom))
    tiles = maps.unfold(1, tile_size, 4).unfold(2, tile_size, 4).movedim(3, -1)
    tiles = tiles.reshape(-1, tile_size**2, maps.shape[3])
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles).transpose(0, 1)
