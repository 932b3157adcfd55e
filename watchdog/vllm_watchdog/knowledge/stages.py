"""The steps of vLLM's start-up, and what a hang in each is called."""

from enum import StrEnum

from vllm_watchdog.verdict import Kind


class Stage(StrEnum):
    """A step of start-up. They are in the order in which vLLM passes through them."""

    ARGUMENTS = "arguments"
    RENDEZVOUS = "rendezvous"
    WEIGHTS = "weights"
    COMPILE = "compile"
    WARMUP = "warmup"
    SERVE = "serve"


_WORDS = {
    Stage.ARGUMENTS: "reading its configuration",
    Stage.RENDEZVOUS: "connecting its ranks",
    Stage.WEIGHTS: "loading weights",
    Stage.COMPILE: "profiling or compiling the model",
    Stage.WARMUP: "warming up or capturing graphs",
    Stage.SERVE: "finishing its start",
}
_HANGS: dict[Stage | None, Kind] = {
    Stage.WEIGHTS: Kind.WEIGHT_LOAD_HANG,
    Stage.COMPILE: Kind.COMPILE_HANG,
    Stage.WARMUP: Kind.COMPILE_HANG,
}


def words_for(stage: Stage) -> str:
    """What vLLM is doing, as in "it got no further than loading weights"."""
    return _WORDS[stage]


def hang_kind(stage: Stage | None) -> Kind:
    return _HANGS.get(stage, Kind.INIT_HANG)


def furthest(*stages: Stage | None) -> Stage:
    return max((stage or Stage.ARGUMENTS for stage in stages), key=list(Stage).index)
