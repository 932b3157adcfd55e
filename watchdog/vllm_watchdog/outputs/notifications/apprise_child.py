"""Sends one message through Apprise and exits, so that the watcher never holds its many modules.

The order comes as JSON on stdin, since a command line is public. Without a body, the URL is only checked.
"""

import json
import sys
from enum import IntEnum
from typing import Any
from urllib.parse import parse_qs, urlencode

# Paging services join the messages of one incident by one of these, which Apprise names differently for each.
_KEY_NAMES = ("dedup", "alias", "entity_id")


class Status(IntEnum):
    DONE = 0
    REFUSED = 10
    NO_APPRISE = 11
    UNKNOWN_URL = 12


def carry_out(order: dict[str, str]) -> Status:
    try:
        import apprise
    except ImportError:
        return Status.NO_APPRISE
    service = apprise.Apprise.instantiate(order["url"])
    if service is None:
        return Status.UNKNOWN_URL
    if "body" not in order:
        return Status.DONE
    url = _for_incident(order["url"], service.template_args, order["key"])
    # Opsgenie closes an alert by an id that Apprise must remember.
    asset = apprise.AppriseAsset(app_id="vllm-watchdog", storage_path=order["folder"])
    sent = apprise.Apprise(url, asset=asset).notify(order["body"], notify_type=order["tone"], body_format="text")
    return Status.DONE if sent else Status.REFUSED


def _for_incident(url: str, options: dict[str, Any], key: str) -> str:
    """Adds the incident's key, and `action=map` so that a success closes the page. What the URL says stands."""
    wanted = {name: key for name in _KEY_NAMES if name in options}
    if "map" in options.get("action", {}).get("values", ()):
        wanted["action"] = "map"
    given = parse_qs(url.partition("?")[2])
    added = urlencode({name: value for name, value in wanted.items() if name not in given})
    return f"{url}{'&' if '?' in url else '?'}{added}" if added else url


if __name__ == "__main__":
    sys.exit(carry_out(json.load(sys.stdin)))
