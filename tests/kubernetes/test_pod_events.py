from tests.diagnosis.world import World
from tests.support.waiting import wait_for
from vllm_watchdog.pod_events import PodEvents


def stalled():
    world = World().decode().run(10).show("0.32-rank1-stuck")
    world.seconds_to_incident()
    return world


def poster(api):
    return PodEvents(api.client(), "vllm", lambda: "uid-1")


def reasons(api):
    return [event["reason"] for event in list(api.events.values())]


def test_an_incident_and_its_end_are_one_event_each(api):
    events, world = poster(api), stalled()
    for _ in range(10):
        events.announce(world.tick())
    events.announce(world.decode().run(10).verdict)
    events.flush(60)
    assert reasons(api) == ["VllmStalled", "VllmIncidentOver"]
    opened = next(iter(api.events.values()))
    assert opened["message"].startswith("engine_stall: Rank 1")
    assert (opened["type"], opened["involvedObject"]["uid"]) == ("Warning", "uid-1")


def test_a_restarted_watcher_does_not_post_the_same_incident_again(api):
    verdict = stalled().verdict
    for events in poster(api), poster(api):
        events.announce(verdict)
        events.flush(60)
    assert (reasons(api), len(api.requests), events.problem) == (["VllmStalled"], 2, None)


def test_an_event_waits_until_it_is_allowed(api):
    api.failure = 403
    events = poster(api)
    events.announce(stalled().verdict)
    assert "may not create events" in wait_for(lambda: events.problem, "a complaint")
    api.failure = None
    events.note_recovery("id", "held", "Not restarting.")
    wait_for(lambda: reasons(api) == ["VllmStalled", "VllmNotRestarted"] and not events.problem, "both events")
