"""The gradient methods' default hyperparameters, from their authors' code. It imports no torch."""

from weatherproof.registry.entries import Traits

CIFAR_MAX_SIZE = 64  # up to this side in pixels, the optimiser is CIFAR's and not ImageNet's
CIFAR_BATCH_SIZE, IMAGENET_BATCH_SIZE = 200, 64
EATA_CIFAR_100 = {"beta": 1, "similarity": 0.1}  # the planner sets these for cifar-100-c only
ROID_METHODS = ("roid", "cmf")
MAX_FISHER_IMAGES = 2000
MIN_STATISTICS_IMAGES = 8  # the newer methods estimate no mean or variance from fewer
SMALL_BATCH_METHODS = ("cmf", "zerosiam", "spa")  # below that, they use the stored statistics


def resolve_optimiser(
    method: str,
    optimiser: str,
    rate: float | None,
    image_size: int,
    batch_size: int,
    traits: Traits,
) -> tuple[str, float]:
    """Return `optimiser` and `rate`, with the published values for `auto` and None."""
    if optimiser == "auto":
        optimiser = "adam" if image_size <= CIFAR_MAX_SIZE else "sgd"
    if rate is None:
        rate = get_default_rate(method, optimiser, batch_size, traits)
    return optimiser, rate


def get_default_rate(method: str, optimiser: str, batch_size: int, traits: Traits) -> float:
    """Return the learning rate. SGD's follows the script of SAR, which also runs Tent and EATA.

    ROID's authors use the convolutional networks' rate for transformers too. A ConvNeXt diverges
    at that rate, so it gets a tenth, which is the base rate of ZeroSiam's authors for it.
    """
    if optimiser == "adam":
        return 1e-3
    if traits.is_transformer and method not in ROID_METHODS:
        rate = 1e-3 * batch_size / 64
    elif traits.is_layer_norm_cnn and method in ROID_METHODS:
        rate = 2.5e-5 * min(1, batch_size / 32)
    else:
        rate = 2.5e-4 * min(1, batch_size / 32)
    return 2 * rate if (method, batch_size) == ("sar", 1) else rate


def get_eata_defaults(class_count: int) -> dict[str, float]:
    """Return `beta` and `similarity`, on the power law through those for 10 and 1,000 classes.

    These values are not part of a result's address, so changing them needs a `Revision`.
    """
    return {
        "beta": (class_count / 10) ** 1.650515,
        "similarity": 0.4 * (10 / class_count) ** 0.451545,
    }
