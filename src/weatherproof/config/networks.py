"""A network's framing and traits: from its registry entry, from timm, or by building it once."""

from weatherproof.config.settings import Config
from weatherproof.layout import PACKAGE
from weatherproof.models.architectures import describe_architecture, profile_architecture
from weatherproof.registry import get_entry
from weatherproof.registry.entries import Classifier, Traits
from weatherproof.runtime.files import get_cached
from weatherproof.runtime.syntax import list_user_files
from weatherproof.schema.fields import is_custom
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec

BUILT_IN_SIZE = 32


def get_framing(config: Config, classifier: str) -> Framing:
    """Return how images are resized and cropped for `classifier`."""
    entry, dataset, source = get_entry(Classifier, classifier), config.dataset, config.source
    if source.benchmark_size:
        return Framing(source.benchmark_size)
    framing = Framing(BUILT_IN_SIZE, 1.0 if source.fit == "crop" else None)
    if entry.on_hub:
        framing = _get_timm_framing(classifier)
    elif is_custom(classifier):
        framing = Framing(*getattr(entry.load(), "framing", framing))
    if dataset.fit != "auto":
        crop = (framing.crop or 1.0) if dataset.fit == "crop" else None
        framing = Framing(framing.size, crop, framing.interpolation, dataset.fit == "pad" or None)
    return framing if dataset.size == "auto" else framing._replace(size=dataset.size)


def _get_timm_framing(name: str) -> Framing:
    """`crop_mode` stays None where a plain centre crop gives the pixels of timm's transform."""
    model = describe_architecture(name)
    crop_mode = None if model.crop_mode == "center" and model.crop <= 1 else model.crop_mode
    red, green, blue = (round(255 * value) for value in model.mean)
    fill = (red, green, blue) if crop_mode == "border" else None
    return Framing(model.size, model.crop, model.interpolation, None, crop_mode, fill)


def get_classifier_spec(config: Config, classifier: str) -> Spec:
    """Return a network's name and options.

    A timm network has the option `input_size` only where that changes what `Timm` builds, so that
    other results keep their addresses. A benchmark's images, whose size the user did not choose,
    are resized to a fixed input size.
    """
    spec = config.make_spec(entry := get_entry(Classifier, classifier))
    if not entry.on_hub:
        return spec
    size = get_framing(config, classifier).size
    default_size = get_input_size(spec, size)
    requested_size = default_size if config.source.benchmark_size else size
    input_size = profile_architecture(classifier, requested_size).input_size
    if input_size == default_size:
        return spec
    return Spec(name=spec.name, options={"input_size": input_size})


def get_input_size(spec: Spec, size: int) -> int:
    """Return the side of the images that a timm network computes on, given images of `size`."""
    architecture = describe_architecture(spec.name)
    default_size = architecture.size if architecture.has_fixed_size else size
    return int(spec.options.get("input_size", default_size))


def get_traits(config: Config, classifier: str) -> Traits:
    """Return the traits of `classifier`. A custom one is built once, and the result cached."""
    entry = get_entry(Classifier, classifier)
    if entry.traits:
        return entry.traits
    spec, size = get_classifier_spec(config, classifier), get_framing(config, classifier).size
    if entry.on_hub:
        return Traits(*profile_architecture(classifier, get_input_size(spec, size)).traits)
    from weatherproof.models.traits import detect_traits

    sources = [
        *sorted(PACKAGE.glob("models/*.py")),
        *list_user_files(entry.target.partition(":")[0]),
    ]
    return Traits(*get_cached([spec, size], sources, lambda: detect_traits(spec, size)))
