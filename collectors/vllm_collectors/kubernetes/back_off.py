"""How long to leave the Kubernetes API alone after a failure, so that a fleet does not keep an overloaded one down."""

import random
from http import HTTPStatus

from vllm_collectors.kubernetes.api import KubeError

_LONGEST_SECONDS = 30.0


class BackOff:
    def __init__(self, first_seconds: float) -> None:
        self._first = self._next = first_seconds

    def after(self, error: KubeError) -> float:
        if error.is_refusal:
            return _LONGEST_SECONDS
        if error.status != HTTPStatus.TOO_MANY_REQUESTS:
            return max(self._first, error.retry_after)
        seconds, self._next = self._next, min(2 * self._next, _LONGEST_SECONDS)
        return max(seconds, error.retry_after) * random.uniform(1, 1.5)

    def reset(self) -> None:
        self._next = self._first
