"""Escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import re

_FORMULA_PREFIX = r"'*[=+\-@\t\r]"


def escape_formula(text: str) -> str:
    return "'" + text if re.match(_FORMULA_PREFIX, text) else text


def unescape_formula(cell: str) -> str:
    return re.sub(f"^'(?={_FORMULA_PREFIX})", "", cell)
