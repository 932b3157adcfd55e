"""late_rank.py PREFIX RANK: one of three Gloo ranks. Rank 1 skips the last all-reduce; each then dumps its recorder."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

if __name__ == "__main__":
    prefix, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{prefix}store", rank=rank, world_size=3)
    for _ in range(5):
        dist.all_reduce(torch.ones(4))
    if rank != 1:
        dist.all_reduce(torch.ones(4), async_op=True)
    Path(f"{prefix}{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    print("dumped", flush=True)
    time.sleep(600)
