"""--webhook: posts a message as one JSON object, which Slack's incoming webhooks take as it is."""

import asyncio
import html
import json
import ssl
from http import HTTPStatus

import httpx

from vllm_watchdog.outputs.notifications.message import Message, NotDeliveredError
from vllm_watchdog.plumbing.codec import to_json

SECONDS = 10.0
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def post(url: str, message: Message) -> None:
    try:
        status = asyncio.run(_post(url, _body(message)))
    except (TimeoutError, httpx.TimeoutException):
        raise NotDeliveredError(f"it did not answer in {SECONDS:g} s. Check it, and any firewall") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:  # its text may hold the URL
        fix = "Check its address, its certificate (SSL_CERT_FILE) and the proxy (HTTPS_PROXY)"
        raise NotDeliveredError(f"the connection failed ({type(error).__name__}). {fix}") from None
    if not httpx.codes.is_success(status):
        is_final = not httpx.codes.is_server_error(status) and status not in _PASSING
        raise NotDeliveredError(f"it answered with status {status}. Check the URL and its log", is_final=is_final)


async def _post(url: str, body: dict[str, object]) -> int:
    """Posts and returns the status. It is asynchronous: httpx times only each read, and an answer can trickle."""
    address = httpx.URL(url)
    trusted = ssl.create_default_context() if address.scheme == "https" else False
    async with (
        asyncio.timeout(SECONDS),
        httpx.AsyncClient(verify=trusted, trust_env=address.host not in _LOOPBACK, timeout=SECONDS) as client,
        client.stream("POST", address, json=body) as answer,
    ):
        return answer.status_code


def _body(message: Message) -> dict[str, object]:
    change = message.change
    return {
        "event": change.event.value,
        "text": html.escape(message.text, quote=False),
        "incident": json.loads(to_json(change.incident)),
        "state": change.state.value,
        "host": message.host,
        "server": message.server,
        # For Slack: show the text as it is, and fetch no URL that a log line holds.
        "mrkdwn": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }
