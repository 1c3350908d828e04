"""A self-contained HTML page of numbered thumbnails."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from PIL import Image

from weatherproof.data.decoding import decode_image
from weatherproof.data.sources.file_tree import Member, normalise_unicode
from weatherproof.errors import UserError
from weatherproof.runtime.files import write_atomically, write_text
from weatherproof.schema.framing import Framing

THUMBNAIL_SIZE = 224
HEAD = f"""<!doctype html>
<meta charset="utf-8"><meta name="generator" content="weatherproof suggest">
<title>Images to label</title>
<style>
body {{ font: 14px sans-serif; display: flex; flex-wrap: wrap; gap: 16px }}
figure {{ width: {THUMBNAIL_SIZE}px; margin: 0; overflow-wrap: anywhere }}
</style>
"""


def check_sheet_path(path: Path) -> None:
    """Raise UserError, before any work is done, if `path` cannot or must not be written."""
    if path.suffix.lower() != ".html":
        raise UserError(f"The contact sheet's name must end in .html, and {path} does not.")
    if not path.exists():
        with write_atomically(path, sync=False) as temporary_path:
            temporary_path.touch()
        path.unlink()
    elif b"weatherproof suggest" not in path.read_bytes():
        raise UserError(f"{path} exists, and is not a contact sheet. Name another with --sheet.")


def write_contact_sheet(
    path: Path, files: Sequence[Member], captions: Sequence[str], bit_depth: int | None
) -> None:
    framing, figures = Framing(THUMBNAIL_SIZE, pad=True, bit_depth=bit_depth), []
    for number, (file, caption) in enumerate(zip(files, captions, strict=True), 1):
        thumbnail = io.BytesIO()
        Image.fromarray(decode_image(file.read(), file.path, framing)).save(thumbnail, "JPEG")
        source = "data:image/jpeg;base64," + base64.b64encode(thumbnail.getvalue()).decode()
        name = escape(normalise_unicode(file.path))
        figures.append(
            f'<figure><img src="{source}" alt="{name}">'
            f"<figcaption><b>{number}. {escape(caption)}</b><br>{name}</figcaption></figure>\n"
        )
    write_text(path, HEAD + "".join(figures))
