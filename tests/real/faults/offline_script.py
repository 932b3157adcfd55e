"""A batch job: `LLM()` with two ranks, no port and no metrics. It touches $FAULTS/busy once it has generated."""

import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1],
        tensor_parallel_size=2,
        dtype="float32",
        enforce_eager=True,
        max_model_len=1024,
        kv_cache_memory_bytes=200_000_000,
        gpu_memory_utilization=0.05,
        worker_extension_cls="rank_fault.Nothing",
    )
    while not Path(os.environ["FAULTS"], "done").exists():
        llm.generate(["Once upon a time"] * 4, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))
        Path(os.environ["FAULTS"], "busy").touch()
