"""`auto` fits several candidates, and selects the best, a mixture of the best, or none."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor, nn

from weatherproof.variation.fitted.base import Fitted
from weatherproof.variation.fitted.chain import Chain, apply_links
from weatherproof.variation.fitted.context import MEASURED_BATCHES, FitContext, fork_seeded_rng
from weatherproof.variation.fitted.distance import DISTANCE_TOLERANCE
from weatherproof.variation.fitted.filter import Filter
from weatherproof.variation.fitted.layers import Layers
from weatherproof.variation.fitted.probe import PROBE_STEPS, run_probe

MAX_RESIDUAL_FRACTION = 0.5  # of the clean images' distance, for a good fit
INFORMATION_TOLERANCE = 0.05  # nats of a probe's information
CHAIN_INDEX = 0  # among the candidates

log = logging.getLogger(__name__)


class CandidateScore(NamedTuple):
    distance: float
    information: float


def select_candidates(clean: CandidateScore, candidates: dict[int, CandidateScore]) -> list[int]:
    """Return the indices of the useful candidates within `INFORMATION_TOLERANCE` of the best.

    A useful candidate has a clear gain in information, or else a good fit and no clear loss. The
    probe underestimates gains: a clean-trained network is often confidently wrong, and thumbnails
    hide a large image's noise and blur.
    """
    useful = {
        index: score.information
        for index, score in candidates.items()
        if score.distance < clean.distance
        and score.information - clean.information
        > (
            -INFORMATION_TOLERANCE
            if score.distance < MAX_RESIDUAL_FRACTION * clean.distance
            else INFORMATION_TOLERANCE
        )
    }
    return [
        index
        for index, information in useful.items()
        if information > max(useful.values()) - INFORMATION_TOLERANCE
    ]


class Composition(Fitted):
    """Fits `second` to the residual shift of `first`, which is already fitted."""

    def __init__(self, first: Fitted, second: Fitted) -> None:
        super().__init__(second.effort)
        self.first, self.second, self.z_size = first, second, first.z_size + second.z_size

    @property
    def noise_channels(self) -> int:
        return self.first.noise_channels + self.second.noise_channels

    @property
    def expected_batch_count(self) -> float:
        return self.second.expected_batch_count

    @property
    def description(self) -> str:
        return f"{self.first.description}, then {self.second.description}"

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        zs = z.tensor_split([self.first.z_size], 1)
        noises = noise.tensor_split([self.first.noise_channels], 1)
        return self.second.decode(self.first.decode(code, zs[0], noises[0]), zs[1], noises[1])

    def fit(self, context: FitContext) -> None:
        self.second.fit(context.prepend_transform(self.first))


class Auto(Fitted):
    """Each image's noise selects a candidate, so gradient ascent on z does not switch it."""

    kept: Tensor
    verdicts: Tensor  # each candidate's score, then the clean images'; NaN until measured
    distances: Tensor  # from the site: the clean images', and this model's

    def __init__(self, effort: float) -> None:
        super().__init__(effort)
        self.chain = Chain(effort)
        self.candidates = [self.chain, Filter(effort), Layers(effort)]
        self.candidates.append(Composition(self.chain, Layers(effort / 2)))
        self.others = nn.ModuleList(self.candidates[1:])
        self.z_size = max(candidate.z_size for candidate in self.candidates)
        self.register_buffer("kept", torch.zeros(len(self.candidates), dtype=torch.bool))
        self.register_buffer("verdicts", torch.full([len(self.candidates) + 1, 2], torch.nan))
        self.register_buffer("distances", torch.zeros(2))

    @property
    def expected_batch_count(self) -> float:
        probe_batches = len(self.verdicts) * self.effort * PROBE_STEPS
        return probe_batches + sum(candidate.expected_batch_count for candidate in self.candidates)

    @property
    def members(self) -> list[Fitted]:
        return [
            candidate
            for candidate, is_selected in zip(self.candidates, self.kept.tolist(), strict=True)
            if is_selected
        ]

    @property
    def noise_channels(self) -> int:
        return max((member.noise_channels for member in self.members), default=0) + (
            len(self.members) > 1
        )

    @property
    def description(self) -> str:
        return "; or ".join(str(member.description) for member in self.members) or "left as it is"

    @property
    def warning(self) -> str | None:
        before, after = self.distances.tolist()
        if not self.members:
            cause = "no candidate helps"
            if (
                self.verdicts[CHAIN_INDEX].isnan().all()
            ):  # the site was explained without a candidate
                cause = "they look like the clean ones"
                cause += ", apart from their class proportions" * (before > DISTANCE_TOLERANCE)
            return (
                f"Nothing fits the corrupted images: {cause}. The model leaves images as they are, "
                "so training on it does no harm and no good. Self-training needs no such model."
            )
        if after > max(MAX_RESIDUAL_FRACTION * before, DISTANCE_TOLERANCE):
            return f"It fits only in part, and leaves {after / before:.0%} of the distance."
        gain = self.verdicts[:-1][self.kept, 1].max() - self.verdicts[-1, 1]
        if gain < INFORMATION_TOLERANCE and not (
            self.kept[CHAIN_INDEX] and self.verdicts[CHAIN_INDEX, 0] < DISTANCE_TOLERANCE
        ):
            return (
                "It matches the corrupted images' statistics, but a short training on it did not "
                "clearly help. It may be another corruption than theirs: compare the samples."
            )
        return None

    def decode(self, code: Tensor, z: Tensor, noise: Tensor) -> Tensor:
        def decode_member(member: Fitted, mask: Tensor | slice) -> Tensor:
            return member.decode(
                code[mask], z[mask, : member.z_size], noise[mask, : member.noise_channels]
            )

        if len(members := self.members) < 2:
            return (
                decode_member(members[0], slice(None))
                if members
                else apply_links([], code, z, noise)
            )
        choices = (len(members) * torch.special.ndtr(noise[:, -1, 0, 0])).long() % len(members)
        images = torch.empty_like(code)
        for choice in choices.unique().tolist():
            images[choices == choice] = decode_member(members[choice], choices == choice)
        return images

    def fit(self, context: FitContext) -> None:
        """Resume from the stored scores. Each candidate's random numbers are independent."""

        def score_candidate(index: int, model: Fitted | None = None) -> CandidateScore:
            if self.verdicts[index].isnan().any():
                if model:
                    with fork_seeded_rng(context.engine.device):
                        model.fit(context)
                corrupt = model or nn.Identity()
                measurements = (
                    context.measure_distance(corrupt, MEASURED_BATCHES),
                    run_probe(context, corrupt, self.effort),
                )
                name = model.description if model else "clean"
                log.info("%s: distance %.3f, information %.2f", name, *measurements)
                self.verdicts[index] = torch.tensor(measurements)
                context.on_candidate_scored()
            return CandidateScore(*self.verdicts[index].tolist())

        clean, scores = score_candidate(-1), dict[int, CandidateScore]()
        tolerance = context.tolerance
        for index, candidate in enumerate(self.candidates if clean.distance > tolerance else []):
            if isinstance(candidate, Composition):
                # What a wrong chain destroys, no later model can restore.
                distance, information = scores[CHAIN_INDEX]
                is_wrong = (
                    distance > MAX_RESIDUAL_FRACTION * clean.distance
                    or information < clean.information - INFORMATION_TOLERANCE
                )
                if is_wrong or min(score.distance for score in scores.values()) < 2 * tolerance:
                    break
            scores[index] = score_candidate(index, candidate)
            # A chain has too few parameters to overfit the distance.
            if (
                index == CHAIN_INDEX
                and scores[index].distance < tolerance
                and select_candidates(clean, scores)
            ):
                break
        self.kept[select_candidates(clean, scores)] = True
        self.distances.copy_(
            torch.tensor([clean.distance, context.measure_distance(self, MEASURED_BATCHES)])
        )
