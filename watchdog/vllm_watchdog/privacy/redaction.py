"""Removes credentials, prompts, outputs and token ids from text on its way in."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.privacy.client_text import REMOVED, cut_client_text
from vllm_watchdog.privacy.encoding import LINE_LIMIT
from vllm_watchdog.privacy.escapes import strip_escapes
from vllm_watchdog.privacy.patterns import HOW_TO_SPEED_UP, UserPattern
from vllm_watchdog.privacy.secret_names import NAME_ENDING, is_secret, may_name_a_secret

_SHORTEST_SECRET = 6  # a shorter value would match ordinary text; it is still removed beside its name
_MAX_SECRETS = 256

_QUOTED = r"""\\"(?:[^\\]|\\[^"])*+(?:\\")?|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_ASSIGNED = re.compile(
    rf"""((?:{NAME_ENDING})\\?["']? ?[=:] ?)(?!(?:None|null|True|False|true|false)\b|\[removed\])"""
    rf"""(\[(?:{_QUOTED}|[^\]"'])*+\]?|{_QUOTED}|(?:(?:Bearer|Basic) )?[^\s&]++)"""
)
# --api-key takes several values, so everything up to the next option goes.
_FLAG = re.compile(rf"""(--[\w-]{{0,40}}?(?:{NAME_ENDING})["']?,? +)(?!--)(?:(?! ["']?--?[a-z]{{1,40}}\b).)++""")
_SHAPES = re.compile(
    r"(?<=://)[^\s/]{1,512}(?=@)|(?<=Bearer )[\w.~+/=-]{6,}+|(?<=[?&]sig=)[^\s&]++|(?<=Signature=)[^\s&]++"
    r"|\b(?:hf_[A-Za-z0-9]{20,}+|sk-[\w-]{16,}+|gh[pousr]_\w{20,}+|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,512}+\.[\w.-]{16,}+)"
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,256}:([^\s/]{1,256})@")
_STRINGS = re.compile(r"""["']([^"']{1,4096})["']""")


class Redactor:
    def __init__(self, patterns: Iterable[str] = (), secrets: Iterable[str] = ()) -> None:
        self._patterns = [_compile(pattern) for pattern in patterns]
        self._secrets: tuple[str, ...] = ()
        self.add_secrets(secrets)

    @property
    def problem(self) -> str | None:
        """Gives a pattern by its position, because its text may be secret."""
        slow = [str(position) for position, pattern in enumerate(self._patterns, 1) if pattern.timeouts]
        if not slow:
            return None
        return (
            f"--redact pattern number {' and '.join(slow)} took too long on some lines, which were removed whole. "
            f"{HOW_TO_SPEED_UP}"
        )

    def add_secrets(self, secrets: Iterable[str]) -> None:
        """Values to remove wherever they appear, named or not."""
        new = sorted(secret for secret in secrets if len(secret) >= _SHORTEST_SECRET)
        kept = list(dict.fromkeys([*new, *self._secrets]))[:_MAX_SECRETS]
        self._secrets = tuple(sorted(kept, key=len, reverse=True))

    def line(self, text: str) -> str:
        if "\n" in text:
            return "\n".join(self.line(row) for row in text.split("\n"))
        text = cut_client_text(strip_escapes(text).rstrip("\r").replace("\r", " "))
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        text = text[:LINE_LIMIT]
        if may_name_a_secret(text):
            text = _FLAG.sub(rf"\1{REMOVED}", text)
            text = _ASSIGNED.sub(rf"\1{REMOVED}", text)
        text = _SHAPES.sub(REMOVED, text)
        try:
            for pattern in self._patterns:
                text = pattern.sub(REMOVED, text)
        except TimeoutError:
            return REMOVED  # what the pattern would have removed is unknown
        return text

    def argv(self, argv: Sequence[str]) -> tuple[str, ...]:
        return tuple(shown + REMOVED if secret else self.line(shown) for shown, secret in _split_secrets(argv))


def _compile(pattern: str) -> UserPattern:
    try:
        compiled = UserPattern(pattern)
    except ValueError as error:
        raise WatchdogError(f"Cannot redact with the pattern {pattern!r}: {error}. Correct --redact.") from None
    if compiled.search("", 0, 0):
        raise WatchdogError(f"The pattern {pattern!r} matches empty text. Give --redact one that needs a character.")
    return compiled


def _split_secrets(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each argument as (the part to show, the secret part)."""
    values_left = 0
    for argument in argv:
        name, equals, value = argument.partition("=")
        named = " " not in name and is_secret(name)
        if values_left and not argument.startswith("--") and not re.fullmatch(r"-[a-zA-Z]{1,3}", argument):
            values_left -= 1
            yield "", argument
        elif named and equals:
            values_left = 0
            yield name + equals, value
        else:
            takes_many = name.replace("_", "-") == "--api-key"
            values_left = (len(argv) if takes_many else 1) if named and name.startswith("-") else 0
            yield argument, ""


def secrets_in(argv: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    """The credentials that a process was given, so that they can be removed where they appear unnamed."""
    found = {secret for _, secret in _split_secrets(argv)}
    found |= {value for name, value in environ.items() if is_secret(name)}
    for text in (*argv, *environ.values()):
        found.update(_URL_PASSWORD.findall(text))
    for argument in argv:
        for _, value in _ASSIGNED.findall(argument):
            found.update(_STRINGS.findall(value) or [value])
    return found - {"", ",", ", "}
