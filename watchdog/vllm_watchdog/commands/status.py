"""The `status` command: asks a running watchdog."""

import sys

import httpx

from vllm_collectors.system.addresses import host_and_port, reachable
from vllm_collectors.system.http import bounded_get
from vllm_watchdog.config.settings import Settings, split_address
from vllm_watchdog.config.tokens import bearer_header
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.plumbing.codec import from_json
from vllm_watchdog.privacy.escapes import strip_escapes
from vllm_watchdog.verdict import Verdict

_SECONDS = 15.0
_MAX_BYTES = 16 << 20


def show_status(settings: Settings, *, as_json: bool, anonymize: bool) -> int:
    """Returns the exit code."""
    if as_json and anonymize:
        raise WatchdogError("--anonymize applies to the report. Leave out --json, or use `dump --anonymize`.")
    host, port = split_address(settings.listen)
    url = f"http://{host_and_port(reachable(host), port)}"
    headers = bearer_header(settings.token_file)
    with httpx.Client(trust_env=False) as client:
        # The report first: it samples afresh, and the exit code must not be older than what is shown.
        report = None if as_json else _ask(client, url, "/report" + "?anonymize=true" * anonymize, headers)
        body = _ask(client, url, "/status", headers)
    try:
        verdict = from_json(Verdict, body)
    except ValueError:
        raise WatchdogError(f"{url} sent no verdict that this release can read. Check --listen, or upgrade.") from None
    text = strip_escapes((report or body).decode(errors="replace")).replace("\r", "")
    sys.stdout.buffer.write(text.encode())
    return verdict.exit_code()


def _ask(client: httpx.Client, url: str, route: str, headers: dict[str, str]) -> bytes:
    try:
        status, body = bounded_get(client, url + route, seconds=_SECONDS, max_bytes=_MAX_BYTES, headers=headers)
    except (httpx.ConnectError, httpx.InvalidURL, UnicodeError):
        raise WatchdogError(
            f"No watchdog answers at {url}. Give its address as --listen HOST:PORT, or use `vllm-watchdog dump`."
        ) from None
    except httpx.HTTPError as error:
        raise WatchdogError(
            f"{url} gave no whole answer ({type(error).__name__}). Check --listen, or use `vllm-watchdog dump`."
        ) from None
    problems = {
        200: None,
        401: "refused the token. Give the same --token-file as it has.",
        403: "answers only on its own host. Ask from there, or give both sides a --token-file.",
        503: "cannot answer: its loop is stuck or its token is unreadable. See its log, or use `vllm-watchdog dump`.",
    }
    if problem := problems.get(status, f"answered {status}. Check that --listen names the watchdog, not vLLM."):
        raise WatchdogError(f"{url} {problem}")
    return body
