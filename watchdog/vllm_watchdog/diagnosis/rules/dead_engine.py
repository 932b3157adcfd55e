"""With no process in sight, vLLM's own word is all there is."""

from vllm_watchdog.diagnosis.reasons import with_blame
from vllm_watchdog.diagnosis.rules.rule import Rule
from vllm_watchdog.diagnosis.state import Case, FoldState
from vllm_watchdog.verdict import Confidence, Evidence, Finding, Kind, Phase


class DeadEngine(Rule):
    name = "dead_engine"

    def find(self, state: FoldState) -> Case | None:
        if state.life is not None or not state.frontend.is_unhealthy:
            return None
        finding = Finding(
            kind=Kind.WORKER_DIED,
            phase=Phase.SERVING,
            confidence=Confidence.POSSIBLE,
            summary="vLLM's /health says that its engine is dead.",
            evidence=(Evidence("http", "GET /health answered 503"),),
            cause="health",
        )
        finding = with_blame(finding, None, "health", "None of the server's processes can be seen.")
        return Case(finding=finding, rule=self.name, began_at=state.frontend.answered_at, is_consequence=True)

    def is_over(self, case: Case, state: FoldState) -> bool:
        return state.frontend.silent_since is None and not state.frontend.is_unhealthy

    def shows_stuck(self, case: Case, state: FoldState, seconds: float) -> bool:
        return False
