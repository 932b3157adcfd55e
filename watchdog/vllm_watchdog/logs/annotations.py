"""What evidence adds to a log's own words, and how to get those words back."""

import re

_LABELS = {True: "consequence", False: "also"}
_ANNOTATION = re.compile(rf"^\((?:{'|'.join(_LABELS.values())})(?:, rank \d+)?\) | \[\d+ times\]$")


def with_count(text: str, count: int) -> str:
    return f"{text} [{count} times]" if count > 1 else text


def with_label(text: str, *, is_consequence: bool, rank: int | None) -> str:
    """For a line other than the root cause's."""
    who = "" if rank is None else f", rank {rank}"
    return f"({_LABELS[is_consequence]}{who}) {text}"


def without_annotations(text: str) -> str:
    return _ANNOTATION.sub("", text)
