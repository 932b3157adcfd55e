"""A vLLM 0.32 plugin that breaks one stage of a request's path, outside the model, while $FAULTS/<name> exists."""

import asyncio
import os
import sys
import time


def is_on(name):
    return os.path.exists(os.path.join(os.environ["FAULTS"], name))


def held_by_the_test(name):
    while is_on(name):
        time.sleep(0.25)


def guard(owner, method, *, blocks=None, raises=None, only_in=None):
    healthy = getattr(owner, method)

    def guarded(*arguments, **options):
        if blocks:
            held_by_the_test(blocks)
        if raises and is_on(raises) and only_in == sys._getframe(1).f_code.co_name:
            raise ValueError("the test told this thread to fail")
        return healthy(*arguments, **options)

    setattr(owner, method, guarded)


def register():
    from vllm.renderers.base import BaseRenderer
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.engine.core_client import AsyncMPClient
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
    from vllm.v1.structured_output import StructuredOutputManager

    if hasattr(EngineCoreProc, "has_test_faults"):
        return
    EngineCoreProc.has_test_faults = True
    guard(BaseRenderer, "_tokenize_prompt", blocks="tokenizer")
    guard(MsgpackDecoder, "decode", raises="input_die", only_in="process_input_sockets")
    guard(EngineCoreProc, "preprocess_add_request", blocks="input_block")
    guard(Scheduler, "schedule", blocks="scheduler")
    guard(StructuredOutputManager, "_create_grammar", blocks="grammar")
    guard(MsgpackEncoder, "encode_into", blocks="output_block", raises="output_die", only_in="process_output_sockets")

    def unless(name, healthy, otherwise):
        return lambda *arguments, **options: otherwise if is_on(name) else healthy(*arguments, **options)

    KVCacheManager.allocate_slots = unless("no_blocks", KVCacheManager.allocate_slots, None)
    EngineCoreProc.has_work = unless("no_work", EngineCoreProc.has_work, False)

    async def next_output(client, healthy=AsyncMPClient.get_output_async):
        output = await healthy(client)
        while is_on("handler_block"):
            await asyncio.sleep(0.25)
        return output

    AsyncMPClient.get_output_async = next_output
