"""Hosts and ports, as a URL spells them."""

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}


def host_and_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable(listening_host: str) -> str:
    """Where a client on the same host finds it."""
    return _WILDCARDS.get(listening_host, listening_host)
