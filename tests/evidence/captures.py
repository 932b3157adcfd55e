"""Constructed captures: a server of any size whose ranks wait in a collective for one of them."""

from dataclasses import replace

from vllm_collectors.observations import Frame, Role, Stack, Thread
from vllm_collectors.system.environment import Environment
from vllm_watchdog.diagnosis.blame.scene import Scene
from vllm_watchdog.diagnosis.blame.witnesses import find_blame
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.stack_reading import describe, read_stack
from vllm_watchdog.evidence.capture import Capture, HostStack, LogExcerpt, Moment
from vllm_watchdog.evidence.setup import Setup
from vllm_watchdog.knowledge.advice import Trait
from vllm_watchdog.verdict import (
    Activity,
    Confidence,
    Culprit,
    Evidence,
    Incident,
    Kind,
    Phase,
    ProcessVerdict,
    State,
    Verdict,
)

NOW = 1_800_000_000.0
EXECUTOR = "vllm/v1/executor/multiproc_executor.py"
SPAWN = (Frame("<module>", "<string>", 1), Frame("spawn_main", "multiprocessing/spawn.py", 122))
CALL = Frame("Module._call_impl", "torch/nn/modules/module.py", 1789)
LOOP = (*SPAWN, Frame("WorkerProc.worker_main", EXECUTOR, 944))
MODEL = (
    *LOOP,
    Frame("WorkerProc.worker_busy_loop", EXECUTOR, 1041),
    Frame("Worker.execute_model", "vllm/v1/worker/gpu_worker.py", 1328),
    Frame("GPUModelRunner.execute_model", "vllm/v1/worker/gpu_model_runner.py", 4207),
    CALL,
    Frame("Model.forward", "vllm/model_executor/models/llama.py", 241),
    CALL,
    Frame("Block.forward", "vllm/model_executor/models/llama.py", 179),
    CALL,
)
STUCK = (*MODEL, Frame("MLP.forward", "vllm/model_executor/models/llama.py", 143))
WAITING = (
    *MODEL,
    Frame("MLP.forward", "vllm/model_executor/models/llama.py", 144),
    CALL,
    Frame("RowParallelLinear.forward", "vllm/model_executor/layers/linear.py", 1781),
    Frame("GroupCoordinator.all_reduce", "vllm/distributed/parallel_state.py", 745),
)
ENGINE = (
    *SPAWN,
    Frame("EngineCoreProc.run_engine_core", "vllm/v1/engine/core.py", 1496),
    Frame("EngineCoreProc._process_engine_step", "vllm/v1/engine/core.py", 1600),
    Frame("get_response", EXECUTOR, 440),
)
API = (Frame("<module>", "vllm", 10), Frame("main", "vllm/main.py", 120), Frame("run", "asyncio/runners.py", 118))


def idle(line):
    queue = "vllm/distributed/device_communicators/shm_broadcast.py"
    waiting = Frame("MessageQueue.dequeue", queue, 971), Frame("MessageQueue.acquire_read", queue, line)
    return (*LOOP, Frame("WorkerProc.worker_busy_loop", EXECUTOR, 1036), *waiting)


def stack(pid, outermost_first):
    return Stack(at=NOW, pid=pid, threads=(Thread(name="MainThread", frames=outermost_first[::-1]),))


def environment(host, *, address="10.1.2.3", versions=None, variables=None, argv=None):
    return Environment(
        host=host,
        versions={"torch": "2.8.0", "vllm": "0.11.0", "devices": "8 x NVIDIA H100", **(versions or {})},
        interfaces={"lo": ("127.0.0.1",), "eth0": (address,), "eth1": ()},
        argv=argv or ("/usr/bin/python3", "/usr/local/bin/vllm", "serve", "some/model", "--api-key", "[removed]"),
        variables=variables or {},
    )


def incident(**fields):
    defaults = {"kind": Kind.ENGINE_STALL, "phase": Phase.SERVING, "confidence": Confidence.LIKELY}
    return Incident(**{**defaults, "id": "one", "fingerprint": "f", "began_at": NOW - 21, "opened_at": NOW, **fields})


def hang(ranks=2, stuck=1, frames_of=None):
    """Eight ranks to a host. The diagnosis's own rules read the stacks and name the culprit."""
    frames_of = frames_of or (lambda rank: STUCK if rank == stuck else WAITING)
    members = [(Role.API, None, API), (Role.ENGINE, None, ENGINE)]
    members += [(Role.WORKER, rank, frames_of(rank)) for rank in range(ranks)]
    stacks, views, processes = [], [], []
    for pid, (role, rank, frames) in enumerate(members, 100):
        stacks.append(HostStack(f"node-{(rank or 0) // 8}", stack(pid, frames)))
        reading = read_stack(stacks[-1].stack)
        shared = {"pid": pid, "host": stacks[-1].host, "role": role, "rank": rank, "activity": reading.activity}
        views.append(
            ProcessView(
                **shared, runs_model=rank is not None, is_steady=True, is_on_accelerator=False, frame=reading.frame
            )
        )
        processes.append(ProcessVerdict(**shared, frame=describe(reading.frame)))
    fault = incident(summary="", rule="engine_stall")
    fault = find_blame(fault, Scene(ranks=tuple(views[2:]), engines=(views[1],), expected_ranks=ranks), 21)
    fault = replace(fault, advice=Setup().added_to(fault, frozenset({Trait.LIVE, Trait.STACKS})).advice)
    hosts = dict.fromkeys(each.host for each in stacks)
    return Capture(
        at=NOW,
        verdict=Verdict(state=State.STALLED, summary=fault.summary, processes=tuple(processes), incident=fault),
        stacks=tuple(stacks),
        environments=tuple(environment(host, address=f"10.1.2.{n}") for n, host in enumerate(hosts, 1)),
        timeline=(
            Moment(NOW - 600, State.STARTING, "vLLM is starting."),
            Moment(NOW - 400, State.SERVING, "vLLM is serving."),
            Moment(NOW - 1, State.STALLED, fault.summary, "one"),
        ),
    )


def everywhere(text):
    """A capture with this text in each field that the outside world can fill."""
    evidence = (Evidence("log", text, 1, text),)
    fault = incident(
        summary=text, culprit=Culprit(0, 7, text), evidence=evidence, advice=(text,), rule=text, culprit_reason=text
    )
    process = ProcessVerdict(pid=7, role=Role.WORKER, rank=0, host=text, activity=Activity.WORKING, frame=text)
    node = environment(text, versions={text: text}, variables={"NCCL_SOCKET_IFNAME": text}, argv=(text,))
    return Capture(
        at=NOW,
        verdict=Verdict(state=State.CRASHED, summary=text, processes=(process,), incident=fault),
        stacks=(HostStack(text, stack(7, (Frame(text, text, 1),))),),
        logs=(LogExcerpt(text, f"before\n{text}\nafter\n"),),
        environments=(node,),
        timeline=(Moment(NOW - 5, State.CRASHED, text),),
        attachments={text: text},
    )
