import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import SIGNS, create_tiny_config
from weatherproof.data.split import BLOCK_COUNT, ValidationSplit, get_holdout_mask
from weatherproof.data.synthetic.corruptions import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.conditions import CURE_TSR, Condition


def test_signs_are_determined_by_seed_and_split():
    def draw_images(split, seed):
        return draw_signs(split, 42, 32, seed).images

    assert np.array_equal(draw_images("train", 0), SIGNS.images)
    assert not np.array_equal(draw_images("train", 1), SIGNS.images)
    assert not np.array_equal(draw_images("test", 0), SIGNS.images)


@pytest.mark.parametrize("size", [17, 48])
@pytest.mark.parametrize("name", CURE_TSR)
def test_corruption_is_deterministic_and_monotonic_in_severity(name, size):
    clean = draw_signs("test", 28, size, 0)
    corrupted = [
        apply_corruption(clean, Condition("test", name, severity)).images
        for severity in (1, 3, 5, 5)
    ]
    change = [np.abs(images.astype(int) - clean.images).mean() for images in corrupted]
    assert 0 < change[0] < change[1] < change[2]
    assert np.array_equal(corrupted[2], corrupted[3])


@given(st.lists(st.integers(1, 200), min_size=1, max_size=4), st.floats(0, 0.99))
def test_validation_is_a_few_blocks_of_each_class(sizes, fraction):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    mask = get_holdout_mask(labels, fraction)
    for label, size in enumerate(sizes):
        class_mask = mask[labels == label]
        assert abs(class_mask.sum() - fraction * size) <= 1
        assert not class_mask.all()
        assert (np.diff(class_mask.astype(int), prepend=0) == 1).sum() <= BLOCK_COUNT


def test_the_blocks_are_spread_over_the_class():
    assert get_holdout_mask(np.zeros(400, int), 0.1).reshape(4, 100).sum(1).tolist() == [10] * 4


def test_no_validation_photograph_is_trained_on_in_any_condition(tmp_path):
    split = ValidationSplit(SIGNS, 0.34)
    apply_corruption(SIGNS, Condition("train", "snow", 5))[np.arange(41, 4, -1)].save(
        tmp_path / "snow.npz"
    )
    training = split.load_training_sets([tmp_path / "snow.npz"])
    validation = split.load_validation(tmp_path / "snow.npz")
    assert len(training) + len(validation) == 37
    assert set(training.names) <= set(split.clean.names)
    assert set(validation.names) <= set(split.clean_validation.names)
    assert not set(split.clean.names) & set(split.clean_validation.names)


def test_frozen_statistics_of_an_untrained_study_read_the_clean_training_set(tmp_path):
    (weights := tmp_path / "weights.safetensors").touch()
    config = create_tiny_config(
        classifiers="cnn-bn",
        methods="pretrained",
        weights={"cnn-bn": str(weights)},
        evaluation={"adaptations": "batchnorm-site"},
    )
    data = Plan(config).data
    assert data[Condition("train", "snow", 5)].inputs["clean"] == [data[Condition("train")].address]
