"""What a server is called on its node. The name outlasts the server's restarts."""

import hashlib
import re
from os.path import basename

from vllm_collectors.kubernetes.pods import Pod
from vllm_collectors.launchers.ray import serve_deployment
from vllm_collectors.processes.census import FoundServer
from vllm_collectors.vllm.arguments import ServerArguments, is_python

_MAX_LENGTH = 200


def name_for(server: FoundServer, pod: Pod | None, container: str | None) -> str:
    """Where it runs, then what tells it from its neighbours there. Twins get the same."""
    elsewhere = f"container-{server.container.id[:12]}" if server.container else "host"
    place = f"{pod.namespace}_{pod.name}_{container}" if pod else elsewhere
    name = re.sub(r"[^\w.-]", "-", f"{place}_{_own_name(server.choice.argv)}", flags=re.ASCII)
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return name if len(name) <= _MAX_LENGTH else f"{name[:_MAX_LENGTH]}-{digest}"


def _own_name(argv: tuple[str, ...]) -> str:
    """Never an option's value but the port, since /metrics shows the name to anyone."""
    launch, title = ServerArguments(argv).launch(), argv[0] if argv else "unknown"
    if launch.port:
        return str(launch.port)
    if launch.serves_http or launch.serves_grpc or "--headless" in argv:
        return "vllm"
    if is_python(argv) and len(argv) > 2 and argv[1] == "-m":
        return argv[2]
    is_script = is_python(argv) and len(argv) > 1 and argv[1].endswith(".py")
    return serve_deployment(title) or basename(argv[1] if is_script else title.split(" ")[0])
