"""Makes text of names from the operating system, which may hold any bytes."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def valid_text(text: str) -> str:
    """Replaces what UTF-8 cannot encode with U+FFFD, as decoding a log does.

    Python spells an invalid byte of a path or a variable as half of a surrogate pair, and JSON can spell one too. Such
    a string still opens its file, but cannot be stored or sent. So call this where a name becomes something to show.
    """
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
