"""Holds what the counters showed against the stalls. What coincides joins a finding, and the rest becomes notes."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from iostall.analysis.arrays import Curve, ratio
from iostall.analysis.overlap import Overlap, overlap
from iostall.diagnose.causes import Cause
from iostall.diagnose.cohort import JobLoss
from iostall.diagnose.report import Finding, Note
from iostall.diagnose.stalls import Key, Stall
from iostall.diagnose.symptoms.symptom import Symptom, Where
from iostall.units import format_duration, format_share, plural

_DECISIVE = 0.5  # of the lost time
_OF_THE_HOSTS = 0.4  # of what all hosts lost; one odd host does not explain the others' stalls
_MINOR_HOST = 1 / 3  # of the worst host's loss
_MOST_LINES = 4
_NOTICED_SHARE, _NOTICED_SECONDS, _SHORTEST_SECONDS = 0.1, 30, 3
_PACE = "Flush checkpoints at a limited rate, as iostall.Checkpointer does; they then reach shared storage later."


@dataclass(frozen=True)
class _Clue:
    symptom: Symptom
    overlap: Overlap
    lost_seconds: float  # in the stall that it was held against
    on_route: bool | None
    link_full: bool | None

    @property
    def is_strong(self) -> bool:
        telling = self.overlap.rises or not self.symptom.check.needs_calm
        return telling and self.overlap.during * self.overlap.observed >= _DECISIVE

    def overrules(self, cause: Cause) -> bool:
        check = self.symptom.check
        # A full link delays, queues and drops by itself. In a save, that it is not full must have been seen.
        has_room = self.link_full is False if cause is Cause.CHECKPOINT_WRITE else not self.link_full
        return bool(check.cause and cause in check.overrules and self.on_route and has_room and self.is_strong)


class Evidence:
    """Hosts are examined one at a time. Only their symptoms are kept, and the worst host's stalls."""

    def __init__(self, *, name_hosts: bool) -> None:
        self._symptoms: list[Symptom] = []
        self._name_hosts = name_hosts
        self._elsewhere: list[Symptom] = []
        self._most_saves = 0
        self._with_saves: set[Symptom] = set()
        self._clues: dict[Key, list[_Clue]] = defaultdict(list)
        self._worst: dict[Key, Stall] = {}
        self._lost_seconds: dict[Key, float] = defaultdict(float)
        self._told: dict[str, list[Symptom]] = defaultdict(list)  # by the line of evidence that stands for them

    @property
    def wants_stalls(self) -> bool:
        """Whether even a host without symptoms has anything to hold its stalls against."""
        return bool(self._elsewhere)

    def add_elsewhere(self, symptoms: Iterable[Symptom]) -> None:
        """Of switches, servers and other jobs."""
        self._elsewhere += symptoms

    def add_host(self, symptoms: list[Symptom], stalls: dict[Key, Stall], saving: Curve) -> None:
        self._symptoms += symptoms
        self._with_saves.update(_rising_with(saving, symptoms))
        if len(saving.times) > self._most_saves:  # the host that saves most stands for the job
            self._most_saves = len(saving.times)
            self._with_saves.update(_rising_with(saving, self._elsewhere))
        for key, stall in stalls.items():
            self._clues[key] += _clues(symptoms, stall, local=True)
            self._worst[key] = max(self._worst.get(key, stall), stall, key=lambda one: one.seconds)

    def add_loss(self, key: Key, seconds: float) -> None:
        self._lost_seconds[key] += seconds

    def explain(self, account: JobLoss, lost: Curve) -> JobLoss:
        """``lost`` is when the job as a whole lost the account's time."""
        clues = self._gather(account, lost)
        by_check: dict[str, list[_Clue]] = defaultdict(list)
        for clue in sorted(clues, key=_weight, reverse=True):
            by_check[clue.symptom.check.code].append(clue)
        groups = list(by_check.values())[:_MOST_LINES]
        if not groups:
            return account
        decisive = next((group for group in groups if self._decides(group, account)), None)
        groups.sort(key=lambda group: group is not decisive)
        lines = [self._tell(group) for group in groups]
        top = groups[0][0]
        remedy = self._remedy(top.symptom)
        if decisive and (cause := top.symptom.check.cause):
            return replace(account, cause=cause, evidence=[lines[0], *account.evidence, *lines[1:]], remedy=remedy)
        if top.is_strong and remedy != account.remedy:
            account = replace(account, remedy=f"{remedy} {account.remedy}")
        return replace(account, evidence=[*account.evidence[:1], *lines, *account.evidence[1:]])

    def notes(self, findings: list[Finding], lost: Curve) -> list[Note]:
        """One for each check, of the symptoms that no finding tells of. ``lost`` is of those findings."""
        told = {symptom for finding in findings for line in finding.evidence for symptom in self._told.get(line, ())}
        by_check: dict[str, list[Symptom]] = defaultdict(list)
        for symptom in sorted((*self._symptoms, *self._elsewhere), key=lambda symptom: -symptom.seconds):
            if symptom not in told and _is_noticeable(symptom):
                by_check[symptom.check.code].append(symptom)
        notes = []
        for code, (worst, *others) in by_check.items():
            text = f"{self._describe(worst)}, for {format_duration(worst.seconds)}{_more(len(others))}"
            if len(lost.times):
                text += f"; {_coincidence(overlap(worst.intervals, worst.bad, lost))}"
            hosts = list(dict.fromkeys(symptom.host for symptom in (worst, *others) if symptom.host))
            notes.append(Note(code, hosts, text, self._remedy(worst)))
        return notes

    def _gather(self, account: JobLoss, lost: Curve) -> list[_Clue]:
        key = (account.cause, account.mount)
        if key in self._lost_seconds and (account.by_rank or account.hosts):
            if (stall := self._worst.get(key)) is None:  # too brief to have been placed
                return []
            clues = [clue for clue in self._clues[key] if clue.lost_seconds >= _MINOR_HOST * stall.seconds]
        else:  # no single rank's loss, such as a straggler's or a slow collective's
            stall = Stall(account.cause, lost)
            local = [symptom for symptom in self._symptoms if symptom.host in account.hosts or not account.hosts]
            clues = _clues(local, stall, local=True)
        return clues + _clues(self._elsewhere, stall, local=False)

    def _decides(self, group: list[_Clue], account: JobLoss) -> bool:
        if not group[0].overrules(account.cause):
            return False
        if account.cause is Cause.STRAGGLER:  # if the quick ranks' GPUs are throttled too, that is not what slows it
            return sum(one.check is group[0].symptom.check for one in self._symptoms) <= len(account.by_rank)
        by_host = {clue.symptom.host: clue.lost_seconds for clue in group if clue.overrules(account.cause)}
        is_shared = group[0].symptom in self._elsewhere
        return is_shared or sum(by_host.values()) >= _OF_THE_HOSTS * self._lost_seconds[account.cause, account.mount]

    def _tell(self, group: list[_Clue]) -> str:
        clue = group[0]
        others = len({(one.symptom.host, one.symptom.name) for one in group}) - 1
        line = f"{self._describe(clue.symptom)}{_more(others)}; {_coincidence(clue.overlap)}"
        if clue.on_route is None and clue.symptom.where is not Where.JOB:
            line += "; nothing shows whether the job's data passes there"
        self._told[line] += [one.symptom for one in group]
        return line

    def _describe(self, symptom: Symptom) -> str:
        named = symptom.host and (self._name_hosts or symptom in self._elsewhere)
        saves = ", rising with the job's checkpoints" * (symptom in self._with_saves)
        return f"on {symptom.host}, {symptom.text}{saves}" if named else symptom.text + saves

    def _remedy(self, symptom: Symptom) -> str:
        return f"{_PACE} {symptom.check.remedy}" if symptom in self._with_saves else symptom.check.remedy


def _clues(symptoms: list[Symptom], stall: Stall, *, local: bool) -> list[_Clue]:
    """What may not be on the path at all must rise with the stalls. On the path, being there throughout is enough."""
    clues = []
    for symptom in symptoms:
        if not _can_explain(symptom, stall.cause):
            continue
        if (on_route := _is_on_route(symptom, stall, local)) is False:
            continue
        found = overlap(symptom.intervals, symptom.bad, stall.lost, momentary=symptom.check.momentary)
        if found.rises or (found.throughout and on_route):
            clues.append(_Clue(symptom, found, stall.seconds, on_route, stall.route.full if stall.route else None))
    return clues


def _is_on_route(symptom: Symptom, stall: Stall, local: bool) -> bool | None:
    if stall.route:
        return stall.route.carries(symptom)
    if symptom.where is Where.GPU and local:
        return True
    may_be = stall.cause is Cause.UNKNOWN or symptom.where in (Where.LINK, Where.TCP, Where.JOB)
    return None if may_be else False


def _can_explain(symptom: Symptom, cause: Cause) -> bool:
    if cause is Cause.UNKNOWN:
        return symptom.check.worth_a_note or symptom.where is Where.JOB
    about_the_other_kind = symptom.writing == (cause is not Cause.CHECKPOINT_WRITE)
    return cause in symptom.check.explains and (not about_the_other_kind or cause in (Cause.CONTENTION, Cause.HUNG))


def _weight(clue: _Clue) -> tuple[bool, bool, bool, bool, float]:
    found, check = clue.overlap, clue.symptom.check
    lift = (found.during - (found.otherwise or 0)) * found.observed * clue.lost_seconds
    return clue.is_strong, bool(clue.on_route), check.names_culprit, check.cause is Cause.CONTENTION, round(lift, 3)


def _rising_with(saving: Curve, symptoms: list[Symptom]) -> list[Symptom]:
    on_links = (symptom for symptom in symptoms if symptom.where in (Where.LINK, Where.TCP))
    return [symptom for symptom in on_links if overlap(symptom.intervals, symptom.bad, saving).rises]


def _is_noticeable(symptom: Symptom) -> bool:
    fraction = ratio(symptom.seconds, symptom.intervals.seconds.sum())
    lasting = symptom.seconds >= (_SHORTEST_SECONDS if fraction >= _NOTICED_SHARE else _NOTICED_SECONDS)
    return symptom.check.worth_a_note and (lasting or fraction == 1 or symptom.check.momentary)


def _more(count: int) -> str:
    return f" (and {plural(count, 'other')} like it)" if count else ""


def _coincidence(found: Overlap) -> str:
    if not found.observed:
        return "it was not observed during the stalls"
    text = f"that overlaps {format_share(found.during)} of the stalled time"
    if found.otherwise is None:
        text += ", with no calm time to compare"
    else:
        text += f" and {format_share(found.otherwise)} of the rest"
    return text + f" (only {format_share(found.observed)} of the stalled time was observed)" * (found.observed < 0.8)
