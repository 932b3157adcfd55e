"""Loaded into the API server by --middleware. It holds up the event loop while $FAULTS/api or api<pid> exists."""

import os
import time


async def hold_the_loop(request, call_next):
    while any(os.path.exists(os.path.join(os.environ["FAULTS"], name)) for name in ("api", f"api{os.getpid()}")):
        time.sleep(0.25)
    return await call_next(request)
