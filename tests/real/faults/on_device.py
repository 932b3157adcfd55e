"""Loaded by --worker-extension-cls, in place of rank_fault. It puts each CPU worker on a simulated device.

Hosts then only queue their collectives, so the text that comes out is nonsense. Tensor parallelism only.
"""

import torch
from rank_fault import Nothing
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.models.gpt2 import GPT2MLP, GPT2Attention
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.support.device.driver import Driver, Work

__all__ = ["Nothing"]
driver = None


def init_device(worker, on_cpu=CPUWorker.init_device):
    global driver
    driver = Driver(worker.rank)
    on_cpu(worker)


def launch_kernel_before(layer):
    on_cpu = layer.forward

    def forward(*arguments, **options):
        driver.launch(Work.COMPUTE)
        return on_cpu(*arguments, **options)

    layer.forward = forward


def all_reduce(_, shard):
    driver.launch(Work.COLLECTIVE)
    return shard


def all_gather(communicator, shard, dim=-1):
    driver.launch(Work.COLLECTIVE)
    return torch.cat(communicator.world_size * (shard,), dim=dim)


def sample_tokens(worker, *arguments, on_cpu=CPUWorker.sample_tokens, **options):
    sampled = on_cpu(worker, *arguments, **options)
    if worker.rank == 0:  # only the rank that replies needs the result
        driver.synchronize()
    return sampled


launch_kernel_before(GPT2Attention)
launch_kernel_before(GPT2MLP)
CpuCommunicator.all_reduce = all_reduce
CpuCommunicator.all_gather = all_gather
CPUWorker.init_device = init_device
CPUWorker.sample_tokens = sample_tokens
