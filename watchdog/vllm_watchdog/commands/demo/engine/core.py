"""The stand-in engine's two threads. The watchdog knows vLLM's by their names and their file's, so these are alike."""

import queue
from collections.abc import Callable


def process_input_sockets(inputs: queue.Queue[bytes], receive: Callable[[], bytes]) -> None:
    def recv() -> bytes:
        return receive()

    while True:
        inputs.put(recv())


def process_output_sockets(outputs: queue.Queue[bytes], send: Callable[[], None]) -> None:
    while outputs.get():
        send()
