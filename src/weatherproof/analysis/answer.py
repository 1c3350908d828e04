"""A study's findings as sentences, for the report and the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from weatherproof.analysis.class_breakdown import count_confusions, tabulate_predictions
from weatherproof.analysis.label_free import MAX_OVERTURNED
from weatherproof.analysis.naming import BASELINE_METHODS, PROBES, format_condition, format_recipe
from weatherproof.analysis.ranking import COST_TOLERANCE, GAP_COLUMNS, MATERIAL_GAP, Question
from weatherproof.analysis.statistics import AccuracySamples, Interval
from weatherproof.evaluation.metrics import Outputs
from weatherproof.formatting import format_count, format_list
from weatherproof.schema.conditions import SITE

Row = dict[str, Any]
MIN_CONDENSED_ANSWERS = 3  # from this count on, the terminal gets one line for all answers


class Answer:
    """The findings for one question, from its ranked `recipes`.

    `top` ranks first, `saved` is the model in `study_directory / best_directory`, and
    `recommended` is the best for its cost. The headline names `chosen`. Each is a row of `recipes`,
    or empty.
    """

    def __init__(
        self, question: Question, recipes: pd.DataFrame, study_directory: Path, best_directory: Path
    ) -> None:
        self.question, self.recipes = question, recipes
        self.study_directory, self.best_directory = study_directory, best_directory
        self.ranked = recipes[recipes["rank"].notna()]
        self.eligible = self.ranked[self.ranked.flag == ""]
        self.top = _get_first_row(recipes[recipes["rank"] == 1])
        self.saved = _get_first_row(recipes[recipes.kept])
        self.recommended = _get_first_row(recipes[recipes.recommended])
        self.chosen = self.saved or self.recommended or self.top
        self.split = question.evidence.split.iloc[0]

    def list_sentences(self) -> list[tuple[str, str]]:
        """Return (role, text) pairs. A role is `headline`, `warning`, `advice` or `detail`."""
        if not self.chosen:
            return [("headline", f"For {self.question.name}, only a control was trained.")]
        sentences = [("headline", self._format_headline())]
        sentences += [
            ("warning", text) for text in (*self._list_faults(), *self._list_uncertainties())
        ]
        sentences += [("advice", text) for text in self._list_advice()]
        return sentences + [("detail", text) for text in self._list_details()]

    @property
    def rule(self) -> str:
        """The selection rule that chose `saved`, as a sentence."""
        rule = f"the highest accuracy on {self._evidence_description}"
        if self.question.basis == "unlabelled":
            rule = (
                "the most confident and diverse predictions (mutual information) on "
                f"{self._evidence_description}"
            )
        ranked = self.ranked
        method = self.saved["method"]
        is_adapted_probe = method in PROBES and method not in BASELINE_METHODS
        restrictions = {
            "that adapt a probe": self.question.basis == "unlabelled" and is_adapted_probe,
            "that a weights file can hold": not ranked.model.all(),
            "that neither collapsed nor diverged": ranked.flag.any() and not self.saved["flag"],
            "that are not far behind on clean images": ranked.far_behind.any(),
            "that keep the unadapted model's confident predictions": (
                ranked.overturned > MAX_OVERTURNED
            ).any(),
        }
        qualifiers = " and ".join(text for text, applies in restrictions.items() if applies)
        subject = (
            f"Of the recipes {qualifiers}, the selected one"
            if qualifiers
            else "The selected recipe"
        )
        if (seed_count := self.question.evidence.seed.nunique()) == 1:
            return f"{subject} has {rule}."
        return (
            f"{subject} has {rule}, as the mean of {seed_count} seeds. The stored model is its "
            "best seed there."
        )

    @cached_property
    def temperature(self) -> float:
        """The saved model's, as `evaluation.temperature` fitted it, or else 1."""
        # The rows of a site's unlabelled images have no scores, and so no temperature.
        rows = pd.concat([self.question.evidence, self.question.clean_validation])
        rows = self.select_chosen_rows(rows)
        return float(next(iter(rows.temperature.dropna()), 1)) if "temperature" in rows else 1

    def select_chosen_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the `rows` of the chosen recipe's selected seed."""
        return _select_recipe(self.chosen, rows[rows.seed == self.chosen["seed"]])

    @property
    def _reported_rows(self) -> pd.DataFrame:
        """The rows of the headline's score: the saved model's, or else all of the recipe's."""
        rows = self.question.test
        return self.select_chosen_rows(rows) if self.saved else _select_recipe(self.chosen, rows)

    @property
    def _evidence_description(self) -> str:
        question, first = self.question, self.question.evidence.iloc[0]
        image_count = question.evidence.images.max()
        if question.basis == "clean":
            return format_count(image_count, "clean validation image")
        kind = "unlabelled" if question.basis == "unlabelled" else self.split
        condition = format_condition(first.corruption, first.severity)
        images = format_count(image_count, f"{'synthetic ' if first.synthetic else ''}{kind} image")
        return f"{images} of {condition if question.corruption else 'each condition'}"

    def _format_headline(self) -> str:
        name, chosen, rows = self.question.name, self.chosen, self._reported_rows
        if chosen["flag"]:
            reason = f"{_format_recipe(chosen)} ranks first, but collapsed on the test images"
            if self.eligible.empty:
                reason = "every one collapsed or diverged"
            return f"No recipe can be recommended for {name}: {reason}."
        is_unadapted = chosen["adaptation"] == "none" and self.recipes.adaptation.nunique() > 1
        text = f"For {name}, use {_format_recipe(chosen)}{' unadapted' if is_unadapted else ''}"
        if self.saved:
            text = (
                f"The best model for {name} is {_format_recipe(chosen)}, in "
                f"{self.study_directory / self.best_directory}/"
            )
        elif len(self.recipes) == 1:
            text = f"{_format_recipe(chosen)} on {name}"
        if rows.empty:
            return f"{text}. No labelled test images measure it there."
        score = AccuracySamples.from_rows(rows).compute_interval()
        text += f": {score.mean:.1f}% {rows.split.iloc[0]} accuracy ({_format_interval(score)})."
        return text + self._describe_better_adapter(score.mean)

    def _describe_better_adapter(self, accuracy: float) -> str:
        """Name a test-time adapter that scores above `accuracy`, the saved model's."""
        adapters = self.eligible[
            (self.eligible.model == "") & (self.eligible.accuracy >= accuracy + 1)
        ]
        if not (self.saved and (best := _get_first_row(adapters.nlargest(1, "accuracy")))):
            return ""
        return (
            f" {_format_recipe(best)} scores {best['accuracy'] - accuracy:.1f} points more, but "
            "it adapts at test time, so no weights file can hold it."
        )

    def get_outputs(self, *tables: pd.DataFrame) -> Outputs | None:
        """Return the saved model's predictions in the first of `tables` that has them."""
        rows = (self.select_chosen_rows(table).outputs.dropna() for table in tables if self.saved)
        return next((outputs for column in rows for outputs in column), None)

    @cached_property
    def predicted_classes(self) -> pd.DataFrame:
        """The distribution of the saved model's predictions at a site. Empty for any other."""
        question = self.question
        site = self.get_outputs(question.validation, question.test)
        if not site or self.chosen["severity"] != SITE:
            return pd.DataFrame()
        return tabulate_predictions(site)

    @cached_property
    def confusions(self) -> pd.DataFrame:
        """The saved model's confusion matrix on labelled images of a site, or an empty table."""
        site = self.get_outputs(self.question.test, self.question.validation)
        if not site or self.chosen["severity"] != SITE or site.labels.min() < 0:
            return pd.DataFrame()
        return count_confusions(site)

    def _list_faults(self) -> Iterator[str]:
        chosen, rows = self.chosen, self._reported_rows
        if chosen["flag"] and self.saved:
            directory = self.study_directory / self.best_directory
            yield (
                f"{directory}/ holds {_format_recipe(chosen)}, a recipe that {chosen['flag']}. Do "
                "not deploy it."
            )
        elif (
            not chosen["flag"]
            and len(rows)
            and AccuracySamples.from_rows(rows).compute_interval().low <= chosen["majority"]
        ):
            yield (
                "That is not significantly above the majority-class baseline of "
                f"{chosen['majority']:.1f}%. Its balanced accuracy is "
                f"{rows.balanced_accuracy.mean():.1f}%."
            )
        if (
            self.question.basis == "unlabelled"
            and self.select_chosen_rows(self.question.evidence).collapsed.any()
        ):
            yield (
                "It predicts one class for nearly every unlabelled image. Check that this is "
                "correct."
            )
        elif len(table := self.predicted_classes) and table.vanished.any():
            vanished = table[table.vanished]
            yield (
                f"It hardly predicts {format_list(vanished['class'], 10)} there: "
                f"{vanished.images.sum():,} of {table.images.sum():,} images. If the site has such "
                f"objects, it misses them: put a few in train-{self.question.corruption}/<class>/."
            )

    def _list_uncertainties(self) -> Iterator[str]:
        basis, name = self.question.basis, self.question.corruption
        candidates = self.eligible
        inconclusive = candidates[
            (candidates.behind_low <= 0) & (candidates.behind_high > MATERIAL_GAP)
        ]
        inconclusive = inconclusive.sort_values(["recommended", "rank"], ascending=[False, True])
        if not self.top["flag"] and (competitor := _get_first_row(inconclusive)):
            other_count = len(inconclusive) - 1
            others = f" or {format_count(other_count, 'other recipe')}" if other_count else ""
            yield (
                f"The study is too small to tell {_format_recipe(self.top)} from "
                f"{_format_recipe(competitor)}{others}: the lead could be anything from "
                f"{competitor['behind_low']:z.1f} to {competitor['behind_high']:.1f} points. Add "
                f"{self._name_limiting_sample(competitor)}."
            )
        if basis in ("unlabelled", "clean") and len(candidates) > 1:
            criterion = "without labels, by a rule that can be wrong"
            if basis == "clean":
                criterion = f"on clean images, with no images of {name}"
            advice = f"Add validation images of {name} to choose by accuracy there."
            if self.question.name == name:
                advice = (
                    "If you can label a few images, `weatherproof suggest "
                    f"{self.study_directory / self.best_directory} IMAGES` chooses them. Move them "
                    f"to train-{name}/<class>/ and run the study again, which trains on them."
                )
            yield f"It was chosen {criterion}. {advice}"

    def _name_limiting_sample(self, competitor: Row) -> str:
        """Return what to add. More seeds help only if they account for much of the interval."""
        top, other = (
            AccuracySamples.from_rows(_select_recipe(recipe, self.question.evidence))
            for recipe in (self.top, competitor)
        )
        total_gap = top.compute_gap(other)
        image_gap = top.pool_seeds().compute_gap(other.pool_seeds())
        is_seed_limited = total_gap.high - total_gap.low > 1.4 * (image_gap.high - image_gap.low)
        return "seeds" if is_seed_limited else f"{self.split} images"

    def _list_advice(self) -> Iterator[str]:
        recommended, top, saved = self.recommended, self.top, self.saved
        if (
            not recommended
            or top["flag"]
            or self.chosen["flag"]
            or self.recipes.behind.isna().all()
        ):
            return
        if saved and saved["rank"] != 1:
            yield (
                f"{_format_recipe(top)} ranks first on the validation images, with "
                f"{top['validation']:.1f}% against {saved['validation']:.1f}%, but it adapts "
                "at test time, so no weights file can hold it."
            )
        elif recommended["rank"] == 1 and top["cost"] > COST_TOLERANCE * self.eligible.cost.min():
            yield (
                f"{_format_recipe(top)} leads on the {self.split} images, where each cheaper "
                f"recipe is significantly worse or over {MATERIAL_GAP} points behind."
            )
        if recommended["rank"] != 1:
            is_chosen = recommended["rank"] == self.chosen["rank"]
            subject = (
                f"{_format_recipe(recommended)} is"
                if is_chosen
                else f"To save time, use {_format_recipe(recommended)},"
            )
            gap = Interval(*(recommended[column] for column in GAP_COLUMNS))
            yield (
                f"{subject} the cheapest recipe that is not significantly worse than "
                f"{_format_recipe(top)}, nor over {MATERIAL_GAP} points behind. The gap is "
                f"{gap.mean:z.1f} points on the {self.split} images ({_format_interval(gap)}). It "
                f"{_describe_saving(recommended, top)}."
            )

    def _list_details(self) -> Iterator[str]:
        recommended, has_alternatives = self.recommended, len(self.question.evidence) > 1
        if self.saved and has_alternatives:
            yield self.rule
        elif len(self.recipes) > 1:
            yield f"Recipes are ranked by their mean accuracy on {self._evidence_description}."
        if self.saved and self.question.test.empty and self.question.basis != "unlabelled":
            accuracy = self.select_chosen_rows(self.question.evidence).accuracy.mean()
            bias = ", an optimistic estimate, since they selected it" if has_alternatives else ""
            yield (
                f"It scores {accuracy:.1f}% on "
                f"{'those' if has_alternatives else self._evidence_description}{bias}."
            )
        unadapted = self.recipes[self.recipes.adaptation == "none"].dropna(subset="accuracy")
        baseline = _get_first_row(unadapted[unadapted.method.isin(BASELINE_METHODS)])
        if baseline and _format_recipe(baseline) != _format_recipe(self.chosen):
            yield f"Unadapted {baseline['variant']} averages {baseline['accuracy']:.1f}%."
        if pd.notna(majority := self.chosen["majority"]):
            yield f"The majority-class baseline scores {majority:.1f}%."
        for row in {
            _format_recipe(recipe): recipe for recipe in (self.saved, recommended) if recipe
        }.values():
            directory = self.study_directory / (row["model"] or row["run"])
            weights = "weights" if row["model"] else "unadapted weights"
            yield f"The {weights} for {_format_recipe(row)} are in {directory}/."


def summarise_answers(answers: Sequence[Answer]) -> list[str]:
    """Return lines for the terminal: a single answer without its details, or else the headlines."""
    if not answers:
        return ["Nothing could be ranked. Set dataset.validation: 0.1, or add labelled images."]
    if len(answers) >= MIN_CONDENSED_ANSWERS:
        corruptions_by_recipe = defaultdict(list)
        for answer in answers:
            chosen = answer.chosen
            name = _format_recipe(chosen) if chosen and not chosen["flag"] else "no recipe"
            corruptions_by_recipe[name].append(answer.question.corruption)
        summary = "; ".join(
            f"{name} for {', '.join(names)}" for name, names in corruptions_by_recipe.items()
        )
        warning_count = sum(
            any(role == "warning" for role, _ in answer.list_sentences()) for answer in answers
        )
        warnings = [f"The report warns about {warning_count} of these."] if warning_count else []
        return [f"Use {summary}.", *warnings]
    lines = []
    for answer in answers:
        texts = [text for role, text in answer.list_sentences() if role != "detail"]
        lines += texts if len(answers) == 1 else texts[:2]
    return lines


def _get_first_row(rows: pd.DataFrame) -> Row:
    return dict(rows.iloc[0]) if len(rows) else {}


def _select_recipe(recipe: Row, rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows.variant == recipe["variant"]) & (rows.adaptation == recipe["adaptation"])]


def _format_recipe(row: Row) -> str:
    return format_recipe(row["variant"], row["adaptation"])


def _format_interval(interval: Interval) -> str:
    return f"95% interval {interval.low:z.1f} to {interval.high:z.1f}"


def _describe_saving(recommended: Row, top: Row) -> str:
    if COST_TOLERANCE * recommended["minutes"] < top["minutes"]:
        scale, unit = (60, "seconds") if top["minutes"] < 2 else (1, "minutes")
        suffix = (
            ", with the variation model's" if recommended["variation"] or top["variation"] else ""
        )
        recommended_time, top_time = (scale * row["minutes"] for row in (recommended, top))
        return f"takes {recommended_time:.1f} {unit} of training against {top_time:.1f}{suffix}"
    if COST_TOLERANCE * recommended["ms_per_image"] < top["ms_per_image"]:
        return (
            f"takes {recommended['ms_per_image']:.2f} ms an image against {top['ms_per_image']:.2f}"
        )
    return "takes about as long" if top["model"] or not recommended["model"] else "needs no adapter"
