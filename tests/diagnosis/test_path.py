"""Requests that stop outside the model, on a fake clock."""

import itertools
from dataclasses import replace

import pytest

from tests.diagnosis.pairs import each_pair
from tests.diagnosis.stacks import ENGINE as ENGINE_LOOP
from tests.diagnosis.stacks import IN_FORWARD, constructed, recorded
from tests.diagnosis.world import API, ENGINE, FIRST_WORKER, World
from vllm_collectors.observations import Role, Route, Runtime, Stack
from vllm_watchdog.diagnosis.inputs import Inherited
from vllm_watchdog.evidence.capture import Capture, HostStack
from vllm_watchdog.reports.report import render_report

SHAPES = pytest.mark.parametrize("ranks", [2, 0])
THREADS = pytest.mark.parametrize("side", ["input", "output"])
POOL_JOB = "run@concurrent/futures/thread.py"


def traceback_of(side):
    lines = [
        f"Exception in thread Thread-1 (process_{side}_sockets):",
        "Traceback (most recent call last):",
        '  File "/usr/lib/python3.12/threading.py", line 1075, in _bootstrap_inner',
        "    self.run()",
        f'  File "/site-packages/vllm/v1/engine/core.py", line 1, in process_{side}_sockets',
        "    request = decoder.decode(frames)",
        "TypeError: cannot be decoded",
    ]
    return "".join(f"(EngineCore pid={ENGINE}) {line}\n" for line in lines)


def after_a_request(*shape, **options):
    return World(*shape, **options).run(8).decode().run(6).rest().run(20)


def generate_unheard(world, seconds):
    """The engine works and sends, and the front end's series stay as they are."""
    metrics = dict(world.metrics)
    world.decode().decoding.clear()
    world.metrics = metrics
    return world.run(seconds)


def assert_stops_at(world, stage, pid, within):
    assert world.seconds_to_incident() <= within
    incident = world.incident
    assert (incident.stage, incident.culprit.pid, incident.culprit.rank) == (stage, pid, None)
    return incident


@each_pair(ranks=[2, 0], side=["input", "output"], has_log=[True, False], is_generating=[True, False])
def test_a_dead_thread_is_an_incident_that_the_last_tokens_do_not_forgive(ranks, side, has_log, is_generating):
    world = after_a_request(ranks)
    if is_generating:
        world.decode().run(5)
    world.engine().end_thread(f"process_{side}")
    if has_log:
        world.log(traceback_of(side))
    incident = assert_stops_at(world, f"{side}_thread", ENGINE, within=4)
    assert f"{side} thread of the engine has died" in incident.summary
    assert ("TypeError" in incident.summary) is has_log
    assert world.run(20).rest().run(150).verdict.state == "stalled"
    assert [(each.id, each.kind) for each in world.incidents.values()] == [(incident.id, incident.kind)]


def test_a_thread_that_ends_because_its_engine_leaves_is_no_fault():
    world = after_a_request()
    world.engine().end_thread("process_output")
    world.engine().threads = constructed("run_engine_core > shutdown")
    assert not world.run(30).incidents


@THREADS
def test_a_thread_that_samples_keep_missing_has_not_died(side):
    world = after_a_request().decode()
    world.engine().threads = tuple(each for each in world.engine().threads if side not in each.name)
    assert not world.run(400).incidents


def test_a_thread_that_died_before_watching_began_is_suspect_and_keeps_its_incident_open():
    world = after_a_request()
    world.engine().end_thread("process_input")
    incident = world.run(5).incident
    world.restart_watcher()
    assert (world.run(60).verdict.state, world.incident) == ("suspect", None)
    assert "input thread of the engine is missing" in world.verdict.summary
    world.restart_watcher(Inherited(world.life, incident))
    assert world.run(100).incident.id == incident.id


def test_a_release_without_such_a_thread_is_healthy_once_a_request_has_passed():
    world = World()
    world.engine().end_thread("process_input")
    assert world.run(10).decode().run(6).rest().run(60).verdict.state == "idle"
    assert not world.incidents


@SHAPES
@THREADS
def test_a_blocked_thread_is_named_with_its_frame_and_shown_in_the_report(ranks, side):
    world = after_a_request(ranks)
    world.engine().hold_thread(f"process_{side}", "prepare", "take_lock")
    incident = assert_stops_at(world, f"{side}_thread", ENGINE, within=23)
    assert f"{side} thread of the engine has been in take_lock" in incident.summary
    assert world.run(200).incident.id == incident.id
    assert world.rest().run(8).verdict.state == "idle"


def test_the_report_shows_the_thread_that_is_held_up():
    world = after_a_request()
    world.engine().hold_thread("process_input", "prepare", "take_lock")
    world.seconds_to_incident()
    samples = (Stack(at=world.now, pid=pid, threads=actor.threads) for pid, actor in world.actors.items())
    capture = Capture(at=world.now, verdict=world.verdict, stacks=tuple(HostStack("a", each) for each in samples))
    stacks = render_report(capture).partition("## Stacks")[2]
    assert stacks.index("CULPRIT") < stacks.index("process_input_sockets") < stacks.index("take_lock")


def test_a_lone_rank_is_not_blamed_for_its_blocked_output_thread():
    world = World(0).run(8).decode().run(10).show("0.32-one-process-stuck")
    world.engine().hold_thread("process_output", "send")
    assert_stops_at(world, "output_thread", ENGINE, within=25)
    assert world.run(200).incident.stage == "output_thread"


def test_threads_that_are_always_found_at_work_are_no_fault_while_output_flows():
    world = after_a_request().decode()
    world.engine().hold_thread("process_input", "decode")
    world.actors[API].hold_thread("ThreadPool", POOL_JOB, "encode")
    world.clients = 50
    assert not world.run(400).incidents
    assert world.verdict.state == "serving"


@pytest.mark.parametrize(("cpu", "earliest", "latest"), [(0.0, 20, 26), (1.0, 120, 126)])
def test_a_tokenizer_that_clients_wait_for_gets_longer_while_it_computes(cpu, earliest, latest):
    world = after_a_request()
    world.actors[API].hold_thread("ThreadPool", POOL_JOB, "encode")
    world.actors[API].cpu_per_second, world.clients = cpu, 1
    assert earliest <= world.seconds_to_incident() <= latest
    assert (world.incident.kind, world.incident.stage, world.named) == ("frontend_stall", "tokenizer", {API})


def test_a_tokenizer_that_blocks_while_others_still_generate_is_found_when_they_finish():
    world = after_a_request().decode().run(10)
    world.actors[API].hold_thread("ThreadPool", POOL_JOB, "encode")
    world.clients = 1
    assert_stops_at(world.run(10).rest(), "tokenizer", API, within=26)


def test_a_long_job_in_a_pool_that_nobody_waits_for_is_only_a_doubt_until_a_request_passes():
    world = after_a_request()
    world.actors[API].hold_thread("ThreadPool", POOL_JOB, "poll_a_bucket")
    busy = world.actors[API].threads
    assert world.run(200).verdict.state == "suspect"
    world.decode().actors[API].threads = busy
    world.run(6).rest().actors[API].threads = busy
    world.clients = 1
    assert world.run(200).verdict.state == "idle"
    assert not world.incidents


@SHAPES
@pytest.mark.parametrize("clients", ["patient", "impatient", "unceasing", "mid-generation"])
def test_output_that_the_front_end_never_hands_on_names_the_output_handler(ranks, clients):
    world = after_a_request(ranks)
    if clients == "mid-generation":
        world.decode().run(6)
    world.clients, began = 1, world.now
    while not world.incident and world.now - began < 40:
        generate_unheard(world, 2 if clients in ("unceasing", "impatient") or world.now == began else 0)
        if clients != "unceasing":
            world.show("0.32-idle").run(3)
        world.requests_ended[Route.INFERENCE] += clients in ("unceasing", "impatient")
    assert world.incident.opened_at - began <= 27
    assert (world.incident.kind, world.incident.stage, world.named) == ("frontend_stall", "output_handler", {API})
    world.clients = 0
    assert world.show("0.32-idle").run(200).incident.stage == "output_handler"
    assert world.decode().run(6).incident is None


@SHAPES
@pytest.mark.parametrize("seconds_of_flow", range(8, 12))  # each place between two probes
def test_an_output_handler_that_blocks_between_two_short_requests_is_named_by_the_next(ranks, seconds_of_flow):
    world = after_a_request(ranks).decode().run(seconds_of_flow)
    world.gauges(running=0)
    world.clients = 1
    generate_unheard(world, 2).rest().run(60)
    assert generate_unheard(world, 2).rest().seconds_to_incident() <= 22
    assert (world.incident.stage, world.named) == ("output_handler", {API})


def test_calls_to_the_engine_and_a_cancelled_request_are_not_lost_output():
    world = after_a_request()
    world.clients = 1  # a gateway that keeps its connection
    for _ in range(40):
        world.engine().outputs_per_second = 2
        world.requests_ended[Route.CONTROL] += 1
        world.run(1).rest().run(2)
    assert world.run(5).verdict.state == "idle"
    generate_unheard(world, 2).requests_ended[Route.INFERENCE] += 1
    assert not world.rest().run(200).incidents


def test_an_engine_that_holds_a_cache_for_another_server_is_no_incident():
    world = after_a_request().decode().run(4)
    world.gauges(running=0, cache_usage=0.2)
    world.clients = 1
    assert not generate_unheard(world, 480).incidents


@SHAPES
def test_statistics_are_not_delivery(ranks):
    world = after_a_request(ranks)
    world.gauges(waiting=1)
    world.clients = 1
    assert generate_unheard(world, 10).verdict.state == "suspect"
    assert 110 <= world.seconds_to_incident() <= 116
    assert (world.incident.stage, world.named) == ("scheduler", set())
    assert "nothing is delivered" in world.incident.summary
    assert [world.run(100).incident.id] == list(world.incidents)
    assert world.decode().run(5).incident is None


def test_clients_that_give_up_and_ask_again_do_not_restart_that_clock():
    world = after_a_request()
    began = world.now
    for _ in range(25):
        world.gauges(waiting=1)
        generate_unheard(world, 5).rest().run(3)
        world.requests_ended[Route.INFERENCE] += 1
        assert world.verdict.state != "idle" or world.now - began < 10
    assert [(each.stage, each.resolved_at) for each in world.incidents.values()] == [("scheduler", None)]
    assert world.incident.opened_at - began <= 128
    assert world.run(25).incident is None


def test_a_job_that_the_scheduler_waits_for_is_quoted():
    world = after_a_request()
    world.gauges(waiting=1)
    pool = constructed(f"_worker@concurrent/futures/thread.py > {POOL_JOB} > compile_grammar")
    generate_unheard(world, 0).engine().threads += pool
    world.seconds_to_incident()
    assert "compile_grammar" in world.incident.summary


def test_a_prefill_that_shows_in_no_series_gets_five_start_up_allowances():
    world = after_a_request()
    world.gauges(running=1)
    world.clients = 1
    assert 600 <= generate_unheard(world, 0).seconds_to_incident() <= 606


def test_requests_that_wait_while_the_engine_sleeps_on_its_queue_are_a_stall():
    world = after_a_request().decode().run(4).rest()
    world.gauges(waiting=2)
    assert world.run(15).verdict.state == "suspect"
    assert_stops_at(world, "scheduler", ENGINE, within=128 - 15)
    assert world.decode().run(5).incident is None


def test_a_session_that_waits_for_its_client_is_not_neglected():
    world = after_a_request().decode().run(4).rest()
    world.gauges(waiting=1, deferred=1)
    assert (world.run(300).verdict.state, world.incidents) == ("idle", {})


def with_two_front_ends():
    world = World()
    world.change(API, role=Role.OTHER)
    world.actors[API].true_self = world.actors[API].process
    for pid in (101, 102):
        world.add(pid, Role.API)
    return world.show("0.32-idle").run(20)


def test_one_blocked_front_end_of_two_is_named_though_the_port_answers():
    world = with_two_front_ends().decode().run(5)
    world.actors[102].threads = recorded("0.32-api-blocked")["api"]
    incident = assert_stops_at(world, "front_end", 102, within=24)
    assert (incident.kind, incident.rule) == ("frontend_stall", "frontend_stall")
    assert world.run(150).incident.id == incident.id
    assert world.show("0.32-idle").decode().run(7).incident is None


def test_a_front_end_that_is_never_idle_but_writes_is_not_blocked():
    world = with_two_front_ends().decode()
    world.actors[102].threads = recorded("0.32-api-blocked")["api"]
    world.actors[102].writes_per_second = 500
    assert not world.run(400).incidents


def test_a_rank_that_stays_in_its_step_beside_an_idle_engine_is_suspect():
    world = after_a_request()
    world.worker(1).threads = IN_FORWARD
    assert world.run(130).verdict.summary.startswith("Rank 1 is still inside a step")
    assert (world.verdict.state, world.incidents) == ("suspect", {})
    assert world.rest().run(10).verdict.state == "idle"


def test_a_stuck_scheduler_is_named_as_such():
    world = after_a_request()
    world.engine().threads = constructed(f"{ENGINE_LOOP} > _process_engine_step > a_plugins_wrapper > hold")
    assert "scheduler" in assert_stops_at(world, "scheduler", ENGINE, within=23).summary


def stuck_in_its_first_schedule(world):
    world.run(20).engine().threads = constructed(f"{ENGINE_LOOP} > _process_engine_step > a_plugins_wrapper > hold")
    assert world.seconds_to_incident() <= 23
    return world.incident


@pytest.mark.parametrize("runtime", [Runtime.CPU, Runtime.CUDA])
def test_a_single_gpu_engine_is_a_rank_before_any_sample_has_found_it_in_the_model(runtime):
    incident = stuck_in_its_first_schedule(World(0, runtime=runtime))
    assert (incident.stage, incident.culprit.pid, incident.culprit.rank) == ("scheduler", ENGINE, 0)
    assert "cannot be seen" not in incident.summary


@pytest.mark.parametrize("launch", [{"uses_ray": True}, {"tensor_parallel": None}, {"tensor_parallel": 2}])
def test_an_engine_whose_workers_may_be_elsewhere_is_not_blamed_as_their_rank(launch):
    incident = stuck_in_its_first_schedule(World(0, **launch))
    assert incident.culprit is None or incident.culprit.rank is None


@pytest.mark.parametrize(
    "hang",
    [
        lambda world: world.show("0.32-rank1-stuck"),
        lambda world: world.show("0.32-api-blocked"),
        lambda world: world.engine().hold_thread("process_input", "prepare"),
        lambda world: world.engine().hold_thread("process_output", "send"),
        lambda world: world.engine().end_thread("process_output"),
        lambda world: world.actors[API].hold_thread("ThreadPool", POOL_JOB, "encode"),
        lambda world: world.gauges(running=1),
    ],
)
def test_one_look_at_a_hang_never_says_healthy(hang):
    world = World()
    hang(world)
    assert world.run(4).verdict.state == "suspect"


@pytest.mark.parametrize(("situation", "state"), [(World.rest, "idle"), (World.decode, "serving")])
def test_one_look_at_a_healthy_server_says_so(situation, state):
    assert situation(World()).run(4).verdict.state == state


@SHAPES
def test_an_idle_server_is_asked_and_sampled_seldom(ranks):
    world = after_a_request(ranks)
    probes, samples = world.probes, world.samples
    world.states.clear()
    assert world.run(600).states == {"idle"}
    assert world.probes - probes == 40
    assert world.samples - samples == 5 * len(world.actors)


def test_a_server_that_does_not_show_where_its_loop_waits_is_asked_as_often_as_ever():
    world = World(may_trace=False).run(20)
    probes = world.probes
    assert world.run(60).probes - probes == 30


def test_health_that_fails_is_never_idle():
    world = after_a_request()
    world.observe(probes=(replace(world.last_probe, at=world.now, asked_at=world.now, health_status=503),))
    assert world.run(1).verdict.state == "suspect"


def failed_call(rank, message="ValueError: no", method="fail"):
    lines = [
        "WorkerProc hit an exception.",
        "Traceback (most recent call last):",
        '  File "/site-packages/vllm/v1/executor/multiproc_executor.py", line 1, in _execute_worker_rpc',
        f'  File "/site-packages/vllm/v1/worker/gpu_worker.py", line 1, in {method}',
        message,
    ]
    head = f"(Worker_TP{rank} pid={FIRST_WORKER + rank}) ERROR 12-25 10:00:00 [multiproc_executor.py:1]"
    return "".join(f"{head} {line}\n" for line in lines)


TOLD_THE_CALLER = "".join(
    f"(EngineCore pid={ENGINE}) ERROR 12-25 10:00:00 [core.py:1] {line}\n"
    for line in (
        "Invocation of collective_rpc method failed",
        "Traceback (most recent call last):",
        '  File "/site-packages/vllm/v1/engine/core.py", line 1, in _invoke_utility_method',
        "RuntimeError: Worker failed with error 'no', please check the stack trace above for the root cause",
    )
)


@pytest.mark.parametrize("lines", list(itertools.permutations([failed_call(0), failed_call(1), TOLD_THE_CALLER])))
def test_a_call_that_fails_on_an_idle_server_is_no_incident(lines):
    world = after_a_request()
    for text in lines:
        world.log(text)
        world.tick()
    assert (world.run(60).verdict.state, world.incidents) == ("idle", {})


@pytest.mark.parametrize(
    "text",
    [
        failed_call(1),  # the engine still waits for the others
        failed_call(1, method="execute_model") + TOLD_THE_CALLER,
        failed_call(1, "RuntimeError: CUDA error: an illegal memory access was encountered") + TOLD_THE_CALLER,
    ],
)
def test_a_failed_call_excuses_nothing_else(text):
    world = after_a_request()
    world.log(text)
    assert world.run(5).incident.culprit.rank == 1


def call(world, route=Route.CONTROL):
    """The engine's answer goes through its output thread."""
    world.engine().outputs_per_second, world.engine().last_threads = 1, ()
    world.requests_ended[route] += 1
    world.run(1).engine().outputs_per_second = 0
    return world


@pytest.mark.parametrize("every", [4, 9, 29])
def test_calls_that_are_answered_neither_hide_a_blocked_handler_nor_resolve_it(every):
    world = after_a_request()
    world.clients, began = 1, world.now
    for _ in range(120 // every):
        call(generate_unheard(world, 1).show("0.32-idle").run(every - 2))
        world.requests_ended[Route.INFERENCE] += 1
    assert [(each.stage, each.resolved_at) for each in world.incidents.values()] == [("output_handler", None)]
    assert world.incident.opened_at - began <= 30 + every


def test_a_new_watcher_does_not_call_a_blocked_handler_healthy():
    world = after_a_request()
    world.clients = 1
    incident = generate_unheard(world, 2).show("0.32-idle").run(30).incident
    world.restart_watcher(Inherited(world.life, incident))
    assert world.run(100).verdict.state == "suspect"
    assert world.decode().run(10).resolved.id == incident.id


def test_cancelled_requests_that_move_no_series_leave_no_mark():
    world = after_a_request()
    world.clients = 1
    for _ in range(3):
        generate_unheard(world, 2).requests_ended[Route.INFERENCE] += 1
        assert world.rest().run(100).verdict.state == "idle"
    assert not world.incidents


def test_waves_for_engines_that_another_pod_feeds_are_not_lost_output():
    world = after_a_request(data_parallel=2)
    world.clients = 1
    for _ in range(5):
        generate_unheard(world, 2).rest().run(10)
    assert (world.run(60).verdict.state, world.incidents) == ("idle", {})


def test_without_metrics_answers_to_calls_do_not_end_a_pause():
    world = call(after_a_request(has_metrics=False), Route.PAUSE)
    for _ in range(10):
        call(world)
    assert world.run(20).verdict.summary == "vLLM is paused."


@pytest.mark.parametrize(("pauses", "resumes"), [(4, 6), (2, 1)])
def test_counts_that_do_not_show_whether_it_is_paused_are_settled_by_output(pauses, resumes):
    world = World()
    world.requests_ended.update({Route.PAUSE: pauses, Route.RESUME: resumes})
    world.gauges(running=2)
    world.clients = 1
    assert (world.run(200).verdict.summary, world.incidents) == ("vLLM is idle, and may be paused.", {})
    assert world.decode().run(10).rest().run(20).verdict.summary == "vLLM is idle and ready."


def test_a_job_that_was_seen_and_has_passed_does_not_excuse_a_later_one():
    world = after_a_request()
    front_end = world.actors[API]
    free = front_end.threads
    front_end.hold_thread("ThreadPool", POOL_JOB, "encode")
    world.run(5).decode().run(2)
    front_end.threads = free
    world.run(3).rest().run(8).decode().run(5).rest().run(8)
    front_end.hold_thread("ThreadPool", POOL_JOB, "encode")
    world.clients = 1
    assert_stops_at(world, "tokenizer", API, within=26)


@pytest.mark.parametrize(("job", "speed"), [("fetch", 20 << 20), ("_wait@vllm/v1/engine/core_client.py", 0)])
def test_a_download_or_a_scale_up_that_its_caller_waits_for_is_no_incident(job, speed):
    world = after_a_request()
    world.actors[API].hold_thread("ThreadPool", POOL_JOB, job)
    world.actors[API].bytes_per_second, world.clients = speed, 1
    assert not world.run(300).incidents


def test_the_end_of_a_long_first_step_is_not_idleness():
    world = after_a_request().show("0.32-rank1-stuck").run(12)
    world.states.clear()
    assert "idle" not in world.decode().run(5).states
