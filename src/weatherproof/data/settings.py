"""The `dataset` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import Dataset
from weatherproof.schema.fields import (
    Auto,
    Count,
    Items,
    Name,
    NormalisedName,
    Nullable,
    OmitIfNone,
    Section,
    Text,
    UnitFraction,
    make_choice_validator,
)

Size = Annotated[Count, Field(ge=16, le=512)]


class DatasetConfig(Section):
    kind: Annotated[Name, make_choice_validator(get_built_in_entries(Dataset))] = "cure-tsr"
    path: Nullable[Text] = None
    clean: Nullable[Text] = None
    url: Nullable[Text] = None
    checksum: Nullable[Name] = None
    unreal: bool = False
    size: Size | Auto = "auto"
    fit: Annotated[Literal["auto", "crop", "pad", "squash"], NormalisedName] = "auto"
    subset: Nullable[Count] = None
    validation: UnitFraction | Auto = "auto"
    test: UnitFraction | Auto = "auto"
    file_column: OmitIfNone[Nullable[Text]] = None
    label_column: OmitIfNone[Nullable[Text]] = None
    missing_labels: OmitIfNone[Items[Text]] = None
    bit_depth: OmitIfNone[Nullable[Annotated[Count, Field(ge=8, le=16)]]] = None
