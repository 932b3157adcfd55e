"""Loads the shipped signatures, and a site's own."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.knowledge.data_files import FOLDER, problems_in, read_toml
from vllm_watchdog.knowledge.names import Group, SignatureId
from vllm_watchdog.knowledge.signature import SHIPPED, ShippedPattern, Signature
from vllm_watchdog.knowledge.xids import xid_signatures

_SIGNATURES = FOLDER / "signatures"


def load_signatures(extra: Sequence[Path] = ()) -> list[Signature]:
    """All signatures. A site's come first, and replace shipped ones with the same id."""
    own = [signature for path in extra for signature in _read(path)]
    replaced = {signature.id for signature in own}
    return [*own, *(signature for signature in _shipped() if signature.id not in replaced)]


def shipped_advice(signature_id: str) -> tuple[str, ...]:
    return next((signature.advice for signature in _shipped() if signature.id == signature_id), ())


def check_names(signatures: Sequence[Signature]) -> None:
    """Checks that every id and group that the rules read exists, or a rule would silently never fire."""
    ids = Counter(signature.id for signature in signatures)
    groups = {name for one in signatures if isinstance(one.pattern, ShippedPattern) for name in one.pattern.groups}
    problems = [f"no signature has the id {name}" for name in SignatureId if name not in ids]
    problems += [f"no pattern has the group {name}" for name in Group if name not in groups]
    problems += [f"the id {name} is used twice" for name, uses in ids.items() if uses > 1]
    if problems:
        raise WatchdogError(f"{_SIGNATURES}: {'; '.join(problems)}. Correct the files, or install vllm-watchdog again.")


@cache
def _shipped() -> list[Signature]:
    from_files = (signature for path in sorted(_SIGNATURES.glob("*.toml")) for signature in _read(path, SHIPPED))
    signatures = [*xid_signatures(), *from_files]
    check_names(signatures)
    return signatures


def _read(path: Path, context: str | None = None) -> list[Signature]:
    document = read_toml(path)
    entries = document.get("signature")
    if set(document) != {"signature"} or not isinstance(entries, list):
        raise WatchdogError(f"{path} must hold [[signature]] tables and nothing else. See docs/logs.md for an example.")
    signatures: dict[str, Signature] = {}
    for position, entry in enumerate(entries, 1):
        name = f"{path}: signature {position}" + (f" ({entry.get('id', 'no id')})" if isinstance(entry, dict) else "")
        try:
            signature = Signature.model_validate(entry, context=context)
        except ValidationError as error:
            raise WatchdogError(
                f"{name}: {problems_in(error)}. Correct that entry; docs/logs.md lists the fields."
            ) from None
        if signatures.setdefault(signature.id, signature) is not signature:
            raise WatchdogError(f"{name}: its id is used twice. Give each entry its own.")
    return list(signatures.values())
