"""Format counts and lists for messages."""

from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[object], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first few distinct `names`, and count the rest."""
    distinct = list(dict.fromkeys(map(str, names)))
    return separator.join(distinct[:max_count]) + f" and {len(distinct) - max_count:,} more" * (
        len(distinct) > max_count
    )
