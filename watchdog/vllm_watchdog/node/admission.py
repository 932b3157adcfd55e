"""Whether the node agent watches a server, and with which settings."""

from dataclasses import dataclass

from vllm_collectors.kubernetes.node_pods import NodePods
from vllm_collectors.kubernetes.pods import Pod, PodContainer
from vllm_collectors.processes.census import FoundServer
from vllm_watchdog.config.annotations import has_opted_out, settings_for_pod
from vllm_watchdog.config.settings import NodeSettings, Settings
from vllm_watchdog.node.names import name_for


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    name: str
    settings: Settings
    pod: Pod | None = None
    container: PodContainer | None = None
    problems: tuple[str, ...] = ()  # with the pod's annotations

    def is_like(self, other: "Terms") -> bool:
        """One watcher can serve both."""
        uids = {terms.pod and terms.pod.uid for terms in (self, other)}
        return len(uids) == 1 and (self.settings, self.problems) == (other.settings, other.problems)


def terms_for(server: FoundServer, settings: NodeSettings, pods: NodePods | None) -> Terms | None:
    """None for one that is left alone. So is one whose pod is not known yet, since that may have opted out."""
    runs_in = server.container
    pod = pods.with_container(runs_in.id) if pods and runs_in else None
    if pod is None or runs_in is None:
        awaits_its_pod = pods is not None and runs_in is not None and runs_in.pod_uid is not None
        is_excluded = awaits_its_pod or settings.namespace or settings.selector
        return None if is_excluded else Terms(name=name_for(server, None, None), settings=settings)
    container = pod.container_with(runs_in.id)
    if container is None or not is_wanted(pod, settings):
        return None
    own, problems = settings_for_pod(settings, pod.annotations)
    return Terms(
        name=name_for(server, pod, container.name),
        settings=own.model_copy(update={"node_name": pod.name, "container": container.name}),
        pod=pod,
        container=container,
        problems=tuple(problems),
    )


def is_wanted(pod: Pod, settings: NodeSettings) -> bool:
    is_selected = not settings.namespace or pod.namespace in settings.namespace
    return is_selected and not pod.has_sidecar and not has_opted_out({**pod.own_labels, **pod.annotations})
