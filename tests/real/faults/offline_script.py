"""offline_script.py MODEL [drop|keep]: a batch job with `LLM()`, two ranks, no port and no metrics.

It touches $FAULTS/busy once it has generated. With a second word it first builds and uses another `LLM()`, and then
drops or keeps that one.
"""

import gc
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def build():
    return LLM(
        sys.argv[1],
        tensor_parallel_size=2,
        dtype="float32",
        enforce_eager=True,
        max_model_len=1024,
        kv_cache_memory_bytes=200_000_000,
        gpu_memory_utilization=0.05,
        worker_extension_cls="rank_fault.Nothing",
    )


def generate(llm):
    llm.generate(["Once upon a time"] * 4, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))


if __name__ == "__main__":
    if sys.argv[2:]:
        generate(first := build())
        if sys.argv[2] == "drop":
            del first
            gc.collect()
    llm = build()
    while not Path(os.environ["FAULTS"], "done").exists():
        generate(llm)
        Path(os.environ["FAULTS"], "busy").touch()
