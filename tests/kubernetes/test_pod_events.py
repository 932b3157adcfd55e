from dataclasses import replace

from tests.diagnosis.world import World
from tests.support.waiting import wait_for
from vllm_watchdog.diagnosis.outcome import Change, Event
from vllm_watchdog.outputs.pod_events import PodEvents


def stalled():
    world = World().decode().run(10).show("0.32-rank1-stuck")
    world.seconds_to_incident()
    return world


def poster(api, outcome):
    events = PodEvents(api.client(), lambda: "vllm", lambda: "uid-1")
    events.publish(outcome)
    return events


def reasons(api):
    return [event["reason"] for event in list(api.events.values())]


def test_an_incident_and_its_end_are_one_event_each(api):
    world = stalled()
    events = poster(api, world.outcome)
    world.listeners.append(lambda _, outcome: events.publish(outcome))
    world.run(5).decode().run(10)
    wait_for(lambda: "VllmIncidentOver" in reasons(api), "its end")
    assert reasons(api) == ["VllmStalled", "VllmIncidentOver"]
    opened = next(iter(api.events.values()))
    assert opened["message"].startswith("engine_stall: Rank 1")
    assert (opened["type"], opened["involvedObject"]["uid"]) == ("Warning", "uid-1")


def test_a_restarted_watcher_does_not_post_the_same_incident_again(api):
    outcome = stalled().outcome
    posters = [poster(api, outcome)]
    wait_for(lambda: reasons(api), "the first")
    posters.append(poster(api, outcome))
    wait_for(lambda: len(api.requests) == 2, "the second")
    posters[1].finish()
    assert (reasons(api), [each.problem for each in posters]) == (["VllmStalled"], [None, None])


def test_an_event_waits_until_it_is_allowed(api):
    api.failure, outcome = 403, stalled().outcome
    events = poster(api, outcome)
    assert "may not create events" in wait_for(lambda: events.problem, "a complaint")
    api.failure = None
    held = Change(Event.NOT_RESTARTED, outcome.verdict.incident, outcome.verdict.state, "Not restarting.")
    events.publish(replace(outcome, changes=(held,)))
    wait_for(lambda: reasons(api) == ["VllmStalled", "VllmNotRestarted"] and not events.problem, "both events")
