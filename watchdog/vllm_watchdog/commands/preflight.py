"""Checks what the settings point to, before a command that watches begins."""

from vllm_collectors.system import procfs
from vllm_watchdog.config.settings import NodeSettings, Settings
from vllm_watchdog.config.tokens import read_token
from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.logs.catalogue import load_catalogue
from vllm_watchdog.outputs.hook import parse_command
from vllm_watchdog.outputs.notifications.apprise_link import check_urls


def check_settings(settings: Settings) -> None:
    if settings.pid and ((found := procfs.stat(settings.pid)) is None or found.is_dead):
        raise WatchdogError(
            f"There is no process {settings.pid}. In a container, share the server's process namespace."
        )
    if (
        isinstance(settings, NodeSettings)
        and not settings.kubernetes_node
        and (settings.namespace or settings.selector)
    ):
        raise WatchdogError("--namespace and --selector choose among pods. Give --kubernetes-node too.")
    if settings.signatures:
        load_catalogue(settings.signatures)
    if settings.token_file:
        read_token(settings.token_file)
    if settings.on_incident:
        parse_command(settings.on_incident)
    check_urls(settings.notify)
