"""Embed images in an HTML page."""

import base64


def encode_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
