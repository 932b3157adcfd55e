"""serve_app.py MODEL PORT: two replicas of Ray Serve with an engine each. Each has its switches in $FAULTS/<pid>."""

import os
import sys
import time
import uuid
from pathlib import Path

from ray import serve


@serve.deployment(num_replicas=2, health_check_timeout_s=300)
class Replica:
    async def __init__(self, model):
        faults = Path(os.environ["FAULTS"], str(os.getpid()))
        faults.mkdir()
        os.environ["FAULTS"] = str(faults)
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        options = AsyncEngineArgs(
            model,
            dtype="float32",
            enforce_eager=True,
            max_model_len=1024,
            kv_cache_memory_bytes=200_000_000,
            gpu_memory_utilization=0.05,
            worker_extension_cls="rank_fault.Nothing",
        )
        self.engine = AsyncLLM.from_engine_args(options)

    async def __call__(self, _):
        from vllm import SamplingParams

        async for _ in self.engine.generate("Once", SamplingParams(temperature=0, max_tokens=8), uuid.uuid4().hex):
            pass
        return {"pid": os.getpid()}


if __name__ == "__main__":
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    serve.run(Replica.bind(sys.argv[1]))
    print("Both replicas are ready.")
    time.sleep(1200)
