import numpy as np
import pytest
import torch

from weatherproof.variation.spectrum import BAND_COUNT, COLOUR_BASIS, decompose_images


@pytest.mark.parametrize("sides", [(16, 16), (9, 22)])
def test_amplitudes_keep_the_scale_of_stored_profiles(sides):
    """Release 0.3 stored the band norms of the mirrored image's `rfft2`."""
    images = torch.rand(2, 3, *sides, generator=torch.Generator().manual_seed(0))
    channels = np.einsum("dc,bchw->bdhw", COLOUR_BASIS.double().numpy(), images.numpy())
    channels -= channels.mean((2, 3), keepdims=True)
    mirrored = np.pad(channels, [(0, 0), (0, 0), (0, sides[0]), (0, sides[1])], "symmetric")
    power = np.abs(np.fft.rfft2(mirrored)) ** 2
    vertical, horizontal = np.indices(power.shape[2:])
    squared_radii = np.minimum(vertical, 2 * sides[0] - vertical) ** 2 + horizontal**2
    bands = np.log2(squared_radii.clip(1)).astype(int)
    expected = np.stack([power[:, :, bands == band].sum(2) for band in range(BAND_COUNT)], 2)
    np.testing.assert_allclose(decompose_images(images).amplitudes, expected**0.5, 1e-5, 1e-5)
