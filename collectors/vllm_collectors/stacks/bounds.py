"""How much of a stack is kept, and how a whole one is told from a part."""

from vllm_collectors.observations import Frame

MAX_THREADS = 64
MAX_FRAMES = 200
OUTERMOST = ("<module>", "_bootstrap", "_run_module_as_main")  # a whole stack ends in one of these


def trim(frames: list[Frame]) -> None:
    if len(frames) > MAX_FRAMES:  # both ends carry the meaning
        del frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
