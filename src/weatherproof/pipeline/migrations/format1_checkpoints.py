"""Resuming the checkpoints of format 1, whose built-in learners had other submodule names."""

from typing import Any

from torch import Tensor, nn

SUBMODULE_NAMES = {
    "judge": "discriminator",
    "judges": "discriminators",
    "pupil": "generator",
    "average": "ema",
}


def rename_learner_keys(learner: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    """A `load_state_dict` pre-hook that renames format 1's keys in `state`.

    A user's learner that has a submodule with one of the old names keeps it.
    """
    children = dict(learner.named_children())
    for key in list(state):
        name, separator, rest = key.partition(".")
        if separator and name in SUBMODULE_NAMES and name not in children:
            state[f"{SUBMODULE_NAMES[name]}.{rest}"] = state.pop(key)
