"""What a recording could not see. A verdict is only as good as this list is short."""

from collections import defaultdict

from iostall.analysis.ledger import Ledger
from iostall.recording.reader import Part
from iostall.recording.schema import Flag
from iostall.units import plural

_HIDDEN_SHARE = 0.2
HIDDEN_LOADER = (
    "the loop waits for other threads or processes, but no loader wait was seen: wrap its loader in iostall.iterate()"
)


def of_parts(parts: list[Part], *, on_storage: bool) -> list[str]:
    hosts: dict[str, set[str]] = defaultdict(set)
    for part in parts:
        gaps = [record["text"] for record in part.records("limit") if on_storage or not record.get("storage_only")]
        gaps += [
            f"{r['name']} counters are {r['status']}: {r.get('reason')}"
            for r in part.records("source")
            if r["status"] != "collected"
        ]
        gaps += [f"{damage}; the rest was read" for damage in sorted(part.damage)]
        if not part.finished:
            gaps.append("the recording has no end: it is still growing, or was cut off")
        if dropped := sum(record["events"] for record in part.records("dropped")):
            gaps.append(f"{plural(dropped, 'event')} came faster than the recorder could take them, and were dropped")
        if not part.records("process"):
            gaps.append(
                "no PyTorch loader, optimizer or iostall mark was seen; if the job has one, it may have replaced "
                "PYTHONPATH, used python -I or -E, or run in a container or on another host"
            )
        for gap in gaps:
            hosts[gap].add(part.host)
    everywhere = {part.host for part in parts}
    return [gap if where == everywhere else f"on {_some(sorted(where))}: {gap}" for gap, where in hosts.items()]


def of_rank(ledger: Ledger) -> list[str]:
    timeline, gaps = ledger.timeline, []
    if timeline.counted_by == "batches":
        gaps.append("no optimizer step or iostall.step() was seen, so each batch counts as a step")
    if timeline.step_spans.flagged(Flag.NO_RUN_QUEUE).any():
        gaps.append("this kernel keeps no schedstat, so waiting for a CPU cannot be told from being blocked")
    if not ledger.batches.any():
        hidden = (
            timeline.joining.total(timeline.whole)
            > _HIDDEN_SHARE * ledger.steps.seconds.sum() + ledger.collective.sum()
        )
        gaps.append(
            HIDDEN_LOADER
            if hidden
            else "no loader wait was seen in the training thread; iostall.iterate() times any loader"
        )
    return gaps


def _some(hosts: list[str]) -> str:
    return ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
