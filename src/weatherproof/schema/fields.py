"""Field types for settings. Each normalises equivalent spellings of a value."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, Strict

Item = TypeVar("Item")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def is_custom(name: str) -> bool:
    return ":" in name


def is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"timm/\w[\w.-]*", name))


def suggest_nearest(word: str, choices: Iterable[str]) -> str:
    """Suggest the closest valid spelling, or list the choices if none is close."""
    choices = list(choices)
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(choices)}."


def make_choice_validator(
    names: Collection[str], custom: bool = False, suggest: Callable[[str], str] = lambda _: ""
) -> AfterValidator:
    """Return a validator that accepts `names`, and import paths if `custom` is set.

    `suggest` may return a hint for an invalid name. The default hint is the nearest of `names`.
    """

    def check_choice(value: str) -> str:
        if custom and (is_custom(value) or (is_on_hub(value) and "timm/NAME" in names)):
            return value
        for word in value.split("+"):
            if word not in names or (custom and word != value):
                raise ValueError(
                    f"{value!r} is not valid. {suggest(word) or suggest_nearest(word, names)}"
                )
        return value

    return AfterValidator(check_choice)


def _parse_number(value: Any) -> Any:
    """Read 8/255 and 1e-4. Whole numbers become integers, so 1 and 1.0 are one setting."""
    with suppress(ValueError, ZeroDivisionError):
        if not re.search(r"e[+-]?\d{3}", str(value), re.IGNORECASE):
            exact = Fraction(str(value).replace(" / ", "/"))
            return int(exact) if exact.denominator == 1 else float(exact)
    return value


def _parse_text(value: Any) -> Any:
    return value if isinstance(value, list | dict | None) else str(value)


def _parse_name(value: Any) -> Any:
    if not isinstance(text := _parse_text(value), str):
        return value
    if is_custom(text) or "/" in text:
        return text.strip()
    return re.sub(r"[\s_]+", "-", text.strip().lower())


def _parse_joined_set(value: Any) -> str:
    parts = value if isinstance(value, list) else str(value).split("+")
    return "+".join(sorted({str(_parse_name(_parse_number(part))) for part in parts}))


def _parse_items(value: Any) -> Any:
    if isinstance(value, list | dict):
        return value
    return [] if value is None else str(value).split(",")


def _check_unique(items: list[Any]) -> list[Any]:
    if repeated := dict.fromkeys(str(item) for item in items if items.count(item) > 1):
        raise ValueError(f"{', '.join(repeated)} is listed more than once.")
    return items


def _parse_null(value: Any) -> Any:
    return None if str(value).strip().lower() in ("none", "null", "~", "") else value


def _parse_argument(value: Any) -> Any:
    """Custom arguments have no declared type, so convert numeric and boolean strings."""
    if isinstance(value, dict):
        return {str(key): _parse_argument(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_argument(item) for item in value]
    return {"true": True, "false": False}.get(str(value).strip().lower(), _parse_number(value))


NormalisedName = BeforeValidator(_parse_name)
Integer = Annotated[int, Strict(), BeforeValidator(_parse_number)]
Real = Annotated[float, Strict(), BeforeValidator(_parse_number)]
Count = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, le=2**32 - 1)]
Positive = Annotated[Real, Field(gt=0)]
UnitFraction = Annotated[Real, Field(ge=0, lt=1)]
Auto = Annotated[Literal["auto"], NormalisedName]
Text = Annotated[str, BeforeValidator(_parse_text)]
Name = Annotated[str, NormalisedName]
JoinedSet = Annotated[str, BeforeValidator(_parse_joined_set)]  # a set, written snow+rain
Arguments = Annotated[dict[str, Any], BeforeValidator(_parse_argument)]
Nullable = Annotated[Item | None, BeforeValidator(_parse_null)]
Items = Annotated[list[Item], BeforeValidator(_parse_items), AfterValidator(_check_unique)]
NonEmptyItems = Annotated[Items[Item], Field(min_length=1)]
Width = Annotated[Count, Field(le=65536)]
# Omitted from the hash when None, so adding a field changes no stored result's address.
OmitIfNone = Annotated[Item | None, Field(exclude_if=lambda value: value is None)]
