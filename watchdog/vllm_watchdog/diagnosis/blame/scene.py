"""What the witnesses of a hang look at."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vllm_collectors.observations import FlightRecord, Role
from vllm_collectors.topology import Topology
from vllm_watchdog.diagnosis.inputs import ProcessView
from vllm_watchdog.diagnosis.state import FoldState
from vllm_watchdog.diagnosis.tracking.views import names, peer_reports


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    """The engines that do not advance, and their ranks."""

    ranks: tuple[ProcessView, ...]
    engines: tuple[ProcessView, ...] = ()  # those that run no rank themselves
    expected_ranks: int | None  # None: unknown
    flight_records: tuple[FlightRecord, ...] = ()
    topology: Topology = field(default_factory=Topology)
    do_others_advance: bool = False

    @property
    def is_on_accelerators(self) -> bool:
        """Whether the ranks run on accelerators, which is assumed unless one is known to run on a CPU."""
        known = {rank.is_on_accelerator for rank in self.ranks}
        return bool(known) and (True in known or False not in known)

    @property
    def doubt(self) -> str | None:
        """Why the ranks cannot be compared."""
        if self.blind_spot:
            return f"{self.blind_spot}."
        unsteady = [rank for rank in self.ranks if not rank.is_steady]
        return f"There are no recent stacks that agree with each other for {names(unsteady)}." if unsteady else None

    @property
    def lone_rank(self) -> ProcessView | None:
        """The only rank, if it can be waiting for no other."""
        may_be_in_lockstep = self.is_on_accelerators and (self.topology.ranks or 1) > 1 and not self.do_others_advance
        return self.ranks[0] if len(self.ranks) == 1 and not may_be_in_lockstep else None

    @property
    def blind_spot(self) -> str | None:
        """Why a rank that is not in sight may be the one at fault."""
        if self.expected_ranks is None:
            return "How many ranks there are is not known"
        unseen = self.expected_ranks - len(self.ranks)
        return f"{unseen} of {self.expected_ranks} ranks cannot be seen from here" if unseen > 0 else None


def scene_among(views: Sequence[ProcessView], topology: Topology, expected_ranks: int | None) -> Scene:
    ranks = tuple(each for each in views if each.runs_model)
    engines = tuple(each for each in views if each.role is Role.ENGINE and not each.runs_model)
    return Scene(ranks=ranks, engines=engines, expected_ranks=expected_ranks, topology=topology)


def scene_of(state: FoldState, views: Sequence[ProcessView], expected_ranks: int | None) -> Scene:
    remote = (record for report in peer_reports(state) for record in report.flight_records)
    records = {record.rank: record for record in (*state.flight_records, *remote)}
    return replace(scene_among(views, state.topology, expected_ranks), flight_records=tuple(records.values()))
