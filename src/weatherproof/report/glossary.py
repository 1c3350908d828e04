"""The report's glossary of methods, adaptations and streams."""

from collections.abc import Iterator

from weatherproof.analysis.sweeps import format_value
from weatherproof.config.settings import Config
from weatherproof.config.sweep import expand_sweep
from weatherproof.pipeline.plan.labels import Labels

METHODS = {
    "vanilla": "Standard training on the clean images.",
    "at": "Adversarial training: each image is paired with a copy whose pixels are perturbed by "
    "{R} steps of projected gradient ascent.",
    "augmix": "Each image is paired with a mixture of random augmentations of it.",
    "augmix-jsd": "AugMix with its Jensen-Shannon consistency loss between an image and two "
    "mixtures of its augmentations.",
    "mixup": "Training on blends of two images and of their labels (Zhang et al. 2018).",
    "cutmix": "Training on images with a box pasted from another, and labels mixed by area (Yun "
    "et al. 2019).",
    "randaugment": "Training on images after random colour and geometric operations (Cubuk et al. "
    "2020).",
    "dann": "The features are trained to confuse a discriminator between the clean images and the "
    "target domain's (Ganin et al. 2016).",
    "coral": "The logits are trained to have the same covariance on the clean images and on the "
    "target domain's (Sun and Saenko 2016).",
    "mda": "Model-based data augmentation (Robey et al. 2020): each image is paired with G(x, z) "
    "for a random z.",
    "mrt": "Model-based robust training (Robey et al. 2020): each image is paired with G(x, z) "
    "for the highest-loss of {k} random z.",
    "mat": "Model-based adversarial training (Robey et al. 2020): each image is paired with "
    "G(x, z) after {T} steps of gradient ascent on z.",
    "mdat": "A hybrid: {T} steps of gradient ascent on z, from a random z.",
    "mrat": "A hybrid: {T} steps of gradient ascent on z, from the highest-loss of {k} random z.",
    "mat-fast": "Each image is paired with G(x, z) for a persistent z, which takes one step of "
    "gradient ascent per epoch.",
    "self-training": "The classifier also trains on its pseudo-labels of the target domain.",
    "mda-self-training": "The classifier also trains on its pseudo-labels of the target domain, "
    "and each clean image is paired with G(x, z) for a random z.",
    "linear-probe": "Logistic regression on the frozen backbone's features of the clean images.",
    "adapted-probe": "A linear probe that adapts to the target's unlabelled images by "
    "pseudo-labels, allowing for label shift.",
    "mda-adapted-probe": "An adapted probe that is also fitted to the features of G(x, z), for "
    "each clean image x and a random z.",
    "oracle": "A control that trains on labelled corrupted images, which no other method sees. It "
    "is never recommended.",
    "pretrained": "The pretrained network, with no further training.",
}
ADAPTATIONS = {
    "batchnorm": "Blends each test batch's statistics into batch norm (Schneider et al. 2020).",
    "batchnorm-single": "Blends each test image's own statistics into batch norm.",
    "batchnorm-full": "Blends the whole test set's statistics into batch norm.",
    "batchnorm-sorted": "Blends each test batch's statistics into batch norm, on a stream that "
    "is sorted by class.",
    "batchnorm-site": "Sets batch norm's statistics once, from the target's training images, and "
    "freezes them. It adds no inference cost.",
    "tent": "Tunes the norm layers to minimise prediction entropy (Wang et al. 2021).",
    "eata": "Minimises the entropy of confident, non-redundant test images, with a penalty "
    "against forgetting (Niu et al. 2022).",
    "sar": "Minimises the entropy of confident test images by sharpness-aware steps, and resets "
    "on collapse (Niu et al. 2023).",
    "roid": "Weighted self-training on test batches, pulled back to the original weights "
    "(Marsden et al. 2024).",
    "cmf": "ROID with a Kalman filter of the weights in place of the original weights (Lee and "
    "Chang 2024).",
    "zerosiam": "Minimises entropy through a learnt projection of the features, which prevents "
    "collapse.",
    "spa": "Trains degraded views of each test image to give the prediction of the image itself.",
    "neo": "Subtracts the running mean of the test images' features. It takes no gradients.",
    "lame": "Gives test images with similar features similar probabilities (Boudiaf et al. 2022).",
}
STREAMS = {
    "continual": "The adapter receives one corruption after another, with no reset between them.",
    "mixed": "The adapter receives all corruptions shuffled together.",
    "sorted": "The adapter receives one class after another.",
}
SYMBOLS = {"R": ("at", "steps"), "k": ("search", "samples"), "T": ("search", "steps")}


def list_terms(config: Config, labels: Labels) -> Iterator[tuple[str, str]]:
    """Yield (term, definition) for each method, adaptation and stream that `config` uses."""
    settings, symbols = [point.config.model_dump() for point in expand_sweep(config)], {}
    for symbol, (section, key) in SYMBOLS.items():
        values = dict.fromkeys(format_value(point[section][key]) for point in settings)
        symbols[symbol] = f"{symbol} = {' or '.join(values)}"
    if "variation" in config.training_data_kinds:
        yield (
            "G(x, z)",
            "A variation model, learnt from unlabelled images: it corrupts the image x as "
            "specified by the latent vector z.",
        )
    for name, label in labels["method"].items() if config.trains else ():
        yield label, METHODS[name].format(**symbols) if name in METHODS else f"The class {name}."
    if config.evaluation.adapted:
        definitions = {"none": "No test-time adaptation (TTA)."} | ADAPTATIONS
        for name, label in labels["adaptation"].items():
            yield label, definitions.get(name, f"The class {name}.")
        yield from ((f"({label})", STREAMS[name]) for name, label in labels["stream"].items())
