"""Loaded into the API server by --middleware. It holds up the event loop while $FAULTS/api exists."""

import os
import time


async def hold_the_loop(request, call_next):
    while os.path.exists(os.path.join(os.environ["FAULTS"], "api")):
        time.sleep(0.25)
    return await call_next(request)
