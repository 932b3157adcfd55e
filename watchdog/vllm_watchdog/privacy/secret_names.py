"""The names under which credentials go: one table, for redaction and for the allow-list of variables."""

import re

# Each row has a word that makes a name suspect wherever it stands, and the endings that make it a secret's for sure.
# Redaction goes by the ending, so that max_tokens, tokenizer and eos_token_id stay readable.
_NAMES = {
    "key": r"api[_-]?keys?|(?:access|secret|private|account|license|auth)[_-]key(?:[_-]id)?|(?-i:_KEY)",
    "token(?!s|izer)": r"(?<![a-z])token|authtoken",
    "secret": "secret",
    "pass": "passw(?:or)?d|passphrase",
    "credential": "credentials?",
    "auth": "authorization",
    "cookie": "cookie",
    "connection.string": "connection[_-]string",
}
NAME_ENDING = f"(?i:{'|'.join(_NAMES.values())})"
_SECRET = re.compile(f"{NAME_ENDING}$")
_SUSPECT = re.compile("|".join(_NAMES))


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def may_name_a_secret(text: str) -> bool:
    """True of every secret's name, and of some others."""
    return bool(_SUSPECT.search(text.lower()))
