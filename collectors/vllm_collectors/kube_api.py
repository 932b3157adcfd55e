"""The few calls that a pod makes to the Kubernetes API about itself."""

import contextlib
import os
import queue
import ssl
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import httpx

_SECONDS = 5.0
_PIECES_AHEAD = 64  # of up to 64 KiB each


class KubeError(Exception):
    """`status` is the API's answer, or None if there was none."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        return self.status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN)


class KubeApi:
    """Credentials are read at each call: the kubelet rotates them, and their absence must not stop the watchdog."""

    def __init__(self, pod: str, credentials: Path, environ: Mapping[str, str] = os.environ) -> None:
        self.pod = pod
        self._credentials = credentials
        self._host = environ.get("KUBERNETES_SERVICE_HOST", "")
        self._port = environ.get("KUBERNETES_SERVICE_PORT", "443")

    def namespace(self) -> str:
        return self._credential("namespace")

    def create(self, resource: str, body: object) -> None:
        with self._call("POST", resource, f"create {resource}", {}, _SECONDS, body):
            pass

    def read(self, path: str, right: str, query: Mapping[str, str], silence: float) -> Iterator[bytes]:
        """`right` words the permission for an error. `silence` is the read timeout."""
        with self._call("GET", path, right, query, silence) as response:
            yield b""  # connected
            yield from response.iter_bytes()

    @contextlib.contextmanager
    def _call(
        self, method: str, path: str, right: str, query: Mapping[str, str], silence: float, body: object = None
    ) -> Iterator[httpx.Response]:
        if not self._host:
            raise KubeError("KUBERNETES_SERVICE_HOST is not set. Outside a pod, leave out --pod.")
        host = f"[{self._host}]" if ":" in self._host else self._host
        url = f"https://{host}:{self._port}/api/v1/namespaces/{self.namespace()}/{path}"
        headers = {"Authorization": f"Bearer {self._credential('token')}", "Accept-Encoding": "identity"}
        timeout = httpx.Timeout(_SECONDS, read=silence)
        try:
            trust = ssl.create_default_context(cadata=self._credential("ca.crt"))
            with httpx.stream(
                method, url, params=query, json=body, headers=headers, timeout=timeout, verify=trust, trust_env=False
            ) as response:
                if not response.is_success:
                    raise KubeError(_explain(response.status_code, right), response.status_code)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError, ValueError) as error:
            raise KubeError(
                f"The Kubernetes API cannot be reached ({type(error).__name__}). Check the pod's egress rules."
            ) from None

    def _credential(self, name: str) -> str:
        try:
            return (self._credentials / name).read_text(errors="replace").strip()
        except OSError as error:
            raise KubeError(
                f"{self._credentials / name} cannot be read: {error.strerror}. "
                "Mount the service account's token in this container, or leave out --pod."
            ) from None


def _explain(status: int, right: str) -> str:
    if status == httpx.codes.FORBIDDEN:
        return f"The pod's service account may not {right}. Bind it to a Role that allows this."
    if status == httpx.codes.UNAUTHORIZED:
        return "The Kubernetes API does not accept the service account's token. Check its volume."
    if status in (httpx.codes.BAD_REQUEST, httpx.codes.NOT_FOUND):
        return f"The Kubernetes API answered {status} when asked to {right}. Check --pod and --container."
    return f"The Kubernetes API answered {status} when asked to {right}. It will be asked again."


class Stream:
    """Reads an answer on a thread of its own, so that its user can notice quiet and can walk away."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._arrived: queue.Queue[bytes | KubeError | None] = queue.Queue(_PIECES_AHEAD)
        self._is_abandoned = False
        self.is_connected = False
        self.has_ended = False
        self.is_whole = False  # it was ended by the server, not by silence or a broken connection
        threading.Thread(target=self._pump, args=(pieces,), name="kube-stream", daemon=True).start()

    def take(self, seconds: float) -> bytes:
        """All that has arrived, or nothing after `seconds` of quiet."""
        pieces: list[bytes] = []
        with contextlib.suppress(queue.Empty):
            while not self.has_ended and len(pieces) < _PIECES_AHEAD:
                piece = self._arrived.get(timeout=0 if pieces else seconds)
                if isinstance(piece, KubeError) and not self.is_connected:
                    raise piece
                self.is_connected = True
                if not isinstance(piece, bytes):
                    self.has_ended, self.is_whole = True, piece is None
                elif piece:
                    pieces.append(piece)
        return b"".join(pieces)

    def close(self) -> None:
        """The thread ends with its next piece or its read timeout."""
        self._is_abandoned = True

    def _pump(self, pieces: Iterator[bytes]) -> None:
        try:
            for piece in pieces:
                if not self._hand_over(piece):
                    return
        except KubeError as error:
            self._hand_over(error)
        finally:
            self._hand_over(None)

    def _hand_over(self, piece: bytes | KubeError | None) -> bool:
        while not self._is_abandoned:
            with contextlib.suppress(queue.Full):
                self._arrived.put(piece, timeout=1)
                return True
        return False
