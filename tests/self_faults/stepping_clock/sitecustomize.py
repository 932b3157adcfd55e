"""On PYTHONPATH, it sets a program's system clock ahead by the seconds that the link $CLOCK_STEP names."""

import os
import time


def stepped(true_time=time.time):
    return true_time() + float(os.readlink(os.environ["CLOCK_STEP"]))


time.time = stepped
