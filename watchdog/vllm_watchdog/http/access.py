"""Decides who may use the routes that show stacks and logs."""

import base64
import contextlib
import hmac
from pathlib import Path

from fastapi import HTTPException, Request

from vllm_watchdog.config.tokens import read_token
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.http.answers import REFRESH_HEADER

_LOCAL_CLIENTS = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_LOCAL_HOSTS = ("127.0.0.1", "[::1]", "localhost")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


async def check_access(request: Request) -> None:
    """Refuses a request that lacks the token or, where there is no token, comes from another host."""
    token_file: Path | None = request.app.state.token_file
    if token_file is None:
        if not _is_direct_and_local(request):
            raise HTTPException(403, "Connect from this host (`kubectl port-forward` does), or set --token-file.")
        return
    try:
        token = read_token(token_file)
    except WatchdogError:
        raise HTTPException(503, "The watchdog cannot read its token. Check --token-file.") from None
    if not hmac.compare_digest(_offered_token(request), token.encode()):
        hint = "Send `Authorization: Bearer TOKEN`. In a browser, give any name, and the token as the password."
        # On a Basic challenge a browser would keep the refusal from the page, and wait for a password.
        scheme = "Bearer" if REFRESH_HEADER in request.headers else "Basic"
        raise HTTPException(401, hint, {"WWW-Authenticate": f'{scheme} realm="vllm-watchdog"'})


async def may_see_models(request: Request) -> bool:
    """Whether /metrics, which is open to all, may name models. Where there is a token, only its holders see them."""
    if request.app.state.token_file is None:
        return True
    if "authorization" in request.headers:  # a plain scrape must not depend on reading a file
        with contextlib.suppress(HTTPException):
            await check_access(request)
            return True
    return False


def _is_direct_and_local(request: Request) -> bool:
    """The Host matters because a web page can point a name of its own at 127.0.0.1."""
    host = request.headers.get("host", "").lower()
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    is_local = request.client is not None and request.client.host in _LOCAL_CLIENTS and name in _LOCAL_HOSTS
    return is_local and not any(header in request.headers for header in _PROXY_HEADERS)


def _offered_token(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value.strip().encode() if scheme.lower() == "bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""
