"""A long answer from the Kubernetes API, read piece by piece."""

import contextlib
import queue
import threading
from collections.abc import Iterator

from vllm_collectors.kubernetes.api import KubeError

_PIECES_AHEAD = 64  # of up to 64 KiB each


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
        """Abandons the answer. The thread ends with its next piece or its read timeout."""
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
