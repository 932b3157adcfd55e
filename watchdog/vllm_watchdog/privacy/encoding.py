"""How bytes become text, for logs and data files alike."""

import json

LINE_LIMIT = 64 * 1024
BYTES_TO_TELL = 4


def encoding_of(head: bytes) -> str:
    """The codec for a text that begins with `head`: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return json.detect_encoding(head)
