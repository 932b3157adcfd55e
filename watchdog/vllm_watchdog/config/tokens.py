"""Reads the bearer token. That is done at each use, so that a rotated Secret takes effect."""

import codecs
import re
from pathlib import Path

from vllm_watchdog.errors import WatchdogError


def read_token(path: Path) -> str:
    try:
        with path.open("rb") as file:
            token = file.read(4096).removeprefix(codecs.BOM_UTF8).strip()
    except OSError as error:
        raise WatchdogError(f"The token file {path} cannot be read: {error.strerror}. Check --token-file.") from None
    if not re.fullmatch(rb"[!-~]+", token):
        raise WatchdogError(f"The token file {path} must hold one word of ASCII. Try `openssl rand -hex 24 >{path}`.")
    return token.decode()


def bearer_header(path: Path | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {read_token(path)}"} if path else {}
