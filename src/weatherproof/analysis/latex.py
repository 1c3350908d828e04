"""Text and tables as LaTeX. They need booktabs; with graphicx, a wide table also fits its page."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import pandas as pd
from anyascii import anyascii

from weatherproof.analysis.cell_formatting import format_cells, get_best_mask, get_numeric_mask

MAX_ROWS = 36  # of one tabular, which must fit a page with its heading, spacing and footer
MAX_UPRIGHT_HEADINGS = 8  # more of the user's names than this are rotated
MAX_HEADING_LENGTH = 9  # characters; a longer heading takes two lines
# The box is measured, so that only a wide table is scaled and the footer has the table's width.
TEMPLATE = r"""% Needs \usepackage{booktabs,graphicx}.
{\small\setlength{\tabcolsep}{PADDING}%
\providecommand{\rotatebox}[2]{#2}\providecommand{\resizebox}[3]{#3}%
\sbox0{\begin{tabular}{ALIGNMENT}
\toprule
HEADINGS \\
\midrule
ROWS
\bottomrule
\end{tabular}}%
\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi
\leavevmode\vbox{\hsize=\ifdim\wd0<.5\linewidth .5\linewidth\else\wd0\fi
\centerline{\box0}\smallskip\footnotesize\raggedright\noindent
FOOTER\par}}
"""
_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma"
_GREEK += " tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_MATH = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True))
_MATH |= {"±": "pm", "\N{MULTIPLICATION SIGN}": "times", "→": "to", "≤": "le", "≥": "ge"}
_LETTERS = dict(
    zip("ßæÆœŒøØłŁ†", ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "dag"], strict=True)
)
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307", "`'^~=u.", strict=True))
_ACCENTS |= dict(zip("\u0308\u030a\u030b\u030c\u0323\u0327", '"rHvdc', strict=True))
_ESCAPES = (
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {'"': "{''}", "`": "{`}", "\N{EN DASH}": "{--}", "\N{EM DASH}": "{---}", "°": r"$^\circ$"}
    | {"\N{MINUS SIGN}": "$-$"}
    | {character: f"$\\{name}$" for character, name in _MATH.items()}
    | {character: f"\\{name}{{}}" for character, name in _LETTERS.items()}
)

log = logging.getLogger(__name__)


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` with the default fonts of pdfLaTeX, XeLaTeX or LuaLaTeX."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", unicodedata.normalize("NFC", text))
    escaped = "".join(map(_escape_run, re.findall(r"[ -~]+|[^ -~]+", text)))
    return re.sub(r"(?<!\{)(?<!\{-)-(?=-)", "-{}", escaped)  # a ligature would merge hyphens


@cache
def _escape_run(run: str) -> str:
    """pdfLaTeX stops at a character that its fonts lack, so there `run` is transliterated."""
    characters = list(map(_escape_character, run))
    if all(characters):
        return "".join(characters)
    fallback = anyascii(run) or "?"
    log.warning("pdfLaTeX prints %s as %s. Use LuaLaTeX or XeLaTeX, or set labels.", run, fallback)
    return rf"{{\ifdefined\Umathchar {run}\else {escape_latex(fallback)}\fi}}"


def _escape_character(character: str) -> str:
    """Return an empty string if pdfLaTeX's default fonts lack `character`."""
    if character.isascii() or character in _ESCAPES:
        return _ESCAPES.get(character, character)
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return ""


def format_tabular(table: pd.DataFrame, footer: str, groups: Sequence[object] = ()) -> str:
    """Return `table` as a box, or as a paragraph for each MAX_ROWS rows.

    Args:
        table: As for `format_cells`. The cells that `get_best_mask` marks are bold.
        footer: Plain text, printed below the table.
        groups: A key for each row. A rule is drawn wherever it changes.
    """
    shown = format_cells(table)
    numeric, is_best = get_numeric_mask(shown), get_best_mask(table)
    cells = shown.to_numpy(object, copy=True)
    for (row, column), text in np.ndenumerate(cells):
        if numeric[column]:
            text = text.replace("-", "\N{MINUS SIGN}") or "\N{EN DASH}"
        text = escape_latex(text)
        cells[row, column] = rf"\textbf{{{text}}}" if is_best[row, column] else text
    is_rotated = len(table.attrs.get("names", {})) > MAX_UPRIGHT_HEADINGS
    alignments = ["r" if is_number else "l" for is_number in numeric]
    headings = (
        _format_heading(text, alignment, is_rotated)
        for text, alignment in zip(shown, alignments, strict=True)
    )
    fields = {
        "ALIGNMENT": "".join(alignments),
        "PADDING": "2pt" if is_rotated else "4pt",
        "HEADINGS": " & ".join(headings),
        "FOOTER": escape_latex(footer),
    }
    keys, pages = list(groups) or [None] * len(table), []
    label_count = [*numeric, True].index(True)
    for indices in np.array_split(np.arange(len(table)), -(-len(table) // MAX_ROWS)):
        rows = _format_rows(cells[indices], [keys[index] for index in indices], label_count)
        fields["ROWS"] = "\n".join(rows)
        pages.append(re.sub("|".join(fields), lambda match: fields[match[0]], TEMPLATE))
    return "\\par\\bigskip\n".join(pages)


def _format_heading(text: str, alignment: str, is_rotated: bool) -> str:
    if is_rotated and alignment == "r":
        return rf"\rotatebox{{90}}{{{escape_latex(text)}}}"
    text = text.strip()
    spaces = [match.start() for match in re.finditer(" ", text)]
    if len(text) <= MAX_HEADING_LENGTH or not spaces:
        return escape_latex(text)
    index = min(spaces, key=lambda index: abs(2 * index - len(text)))
    lines = rf"{escape_latex(text[:index])}\\{escape_latex(text[index + 1 :])}"
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{lines}\end{{tabular}}"


def _format_rows(cells: np.ndarray, groups: list[object], label_count: int) -> Iterator[str]:
    """Within a group, omit the leading labels that repeat the row above, except for the last."""
    outer_labels = [tuple(row[: max(0, label_count - 1)]) for row in cells]
    has_subgroups = any(outer_labels) and len(set(zip(groups, outer_labels, strict=True))) < len(
        cells
    )
    for index, row in enumerate(cells):
        repeat_count = 0
        if index and groups[index] != groups[index - 1]:
            yield r"\midrule"
        elif index:
            matches = np.equal(outer_labels[index], outer_labels[index - 1], dtype=object)
            repeat_count = [*matches, False].index(False)
            if has_subgroups and not matches.all():
                yield r"\addlinespace[2pt]"
        yield " & ".join([""] * repeat_count + list(row[repeat_count:])) + r" \\"
