"""Why the waits for an object store were long. The tracer has timed each request, so their own figures decide."""

import shlex

from iostall.analysis.arrays import Floats, ratio
from iostall.analysis.files import Fix, Place
from iostall.analysis.objects import ObjectRequests, is_object_store
from iostall.analysis.step_breakdown import StepBreakdown
from iostall.analysis.timeline import Timeline
from iostall.analysis.wait_kinds import WaitKind
from iostall.diagnose import staging
from iostall.diagnose.causes import Cause, RankLoss
from iostall.diagnose.node import Node
from iostall.diagnose.rules.paths import CONGESTION_REMEDY, path_state, stalled_steps
from iostall.diagnose.rules.storage import LARGE_BYTES, TINY_BYTES
from iostall.diagnose.rules.workers import worker_advice
from iostall.diagnose.staging_advice import reads_again
from iostall.recording.reader import Record
from iostall.recording.schema import ObjectClient
from iostall.units import figure, format_duration, format_rate, format_share, format_size, plural

_WAITS = (WaitKind.READ, WaitKind.METADATA)
_THROTTLED = 0.01  # of the attempts
_MOSTLY_CONTENT = 0.5  # of the requests' time
_SERIAL = 1.2  # requests in flight
_FEW_IN_FLIGHT = 8
_CONNECTION_BYTES_PER_SECOND = 60e6  # beyond this, the limit is usually a single connection's and not the path's
_USUAL_LATENCY_SECONDS = 0.03


def take_object_losses(breakdown: StepBreakdown, node: Node, use: staging.CacheUse | None) -> list[RankLoss]:
    """Moves the waits for buckets out of ``breakdown``."""
    reasons = [
        reason
        for reason in breakdown.losses
        if reason.kind in _WAITS and reason.mount and is_object_store(node.mounts[reason.mount])
    ]
    losses = []
    for mount in sorted({str(reason.mount) for reason in reasons}):
        losses.append(_Bucket(breakdown, node, mount, breakdown.lost(*_WAITS, mount=mount), use).loss())
    for reason in reasons:
        del breakdown.losses[reason]
    return losses


def startup_remedy(timeline: Timeline, mount: str, end: float, use: staging.CacheUse | None) -> str:
    """For what a rank downloaded before ``end``, the end of its first step."""
    requests = ObjectRequests([(timeline.part, timeline.owner)], mount, timeline.origin, 0, end)
    options: list[str | None] = []
    if requests.client != ObjectClient.BOTOCORE:
        options.append("download these objects to a node-local disk once, ahead of the jobs (costs local space)")
    elif cache := _cache_of(use, mount):
        options.append(_for_staged(cache, waits_for_answers=True))
    else:
        options.append(
            f"start jobs with `iostall run --stage {shlex.quote(mount)} -- ...`, which keeps what the first one "
            "downloads (costs local space)"
        )
    options.append("fetch several objects or ranges at once, and only those that this rank needs (a code change)")
    return f"The job downloads before it trains: {_either(options)}."


class _Bucket:
    def __init__(
        self, breakdown: StepBreakdown, node: Node, mount: str, lost: Floats, use: staging.CacheUse | None
    ) -> None:
        timeline = breakdown.timeline
        self._breakdown = breakdown
        self._node = node
        self._mount = mount
        self._lost = lost
        self._stalled = stalled_steps(breakdown.steps, lost)
        self._path = path_state(node, mount, self._stalled, writing=False)
        self._workers: int | None = timeline.main_loader.get("num_workers")
        period = (timeline.origin, breakdown.steps.start[0], breakdown.steps.end[-1])
        self._requests = ObjectRequests([(timeline.part, timeline.owner)], mount, *period)
        if not self._requests.seconds:  # a child process reads for the rank
            owners = [(timeline.part, owner) for owner in timeline.part.by_id("process")]
            self._requests = ObjectRequests(owners, mount, *period)
        self._in_flight, self._bytes_per_second = self._requests.load_during(self._stalled)
        self._cache = _cache_of(use, mount) if self._can_stage else None

    @property
    def _can_stage(self) -> bool:
        return self._requests.client == ObjectClient.BOTOCORE

    @property
    def _should_stage(self) -> bool:
        """The cache serves only botocore's reads, and only those that are repeated."""
        return self._can_stage and not self._cache and reads_again(self._breakdown)

    def loss(self) -> RankLoss:
        cause, remedy = self._judge()
        evidence = [*self._evidence(), *self._path.evidence]
        if cause is Cause.FABRIC_CONGESTION and self._path.loss:
            evidence.insert(0, self._path.loss)
        samples = self._breakdown.timeline.samples
        file = samples.files.main(samples.on_storage & samples.on_mount(self._mount))
        fix = None
        if self._should_stage:
            fix = Fix("--stage", self._mount, needs_immutable=cause is not Cause.BANDWIDTH)
        place = Place(code=file.code if file else None, fix=fix)
        return RankLoss(cause, self._lost, evidence, remedy, self._mount, place)

    def _judge(self) -> tuple[Cause, str]:
        requests = self._requests
        if not requests.seconds:
            return Cause.LATENCY, "Check the store and the path to it, and give the client a timeout and retries."
        if self._throttled_fraction >= _THROTTLED:
            return Cause.LATENCY, self._against_throttling()
        if self._path.loss and not self._path.full:
            return Cause.FABRIC_CONGESTION, CONGESTION_REMEDY
        is_serial = self._in_flight < _SERIAL and (self._workers or 0) <= 1
        content_seconds = self._content_seconds()
        if self._path.full or content_seconds > _MOSTLY_CONTENT * requests.seconds:
            is_fast = ratio(requests.size_bytes, content_seconds) > _CONNECTION_BYTES_PER_SECOND
            if self._path.full or not (is_serial and is_fast):
                return Cause.BANDWIDTH, self._against_bandwidth()
            return Cause.CONCURRENCY, self._against_idling()
        size = requests.read_bytes
        if (is_serial and size >= TINY_BYTES) or (self._in_flight < _FEW_IN_FLIGHT and size >= LARGE_BYTES):
            return Cause.CONCURRENCY, self._against_idling()
        return Cause.LATENCY, self._against_latency()

    @property
    def _throttled_fraction(self) -> float:
        return ratio(self._requests.throttled, self._requests.throttled + self._requests.count)

    def _content_seconds(self) -> float:
        """s3torchconnector hands over nothing until a whole part has arrived, so its answers take bytes too."""
        requests = self._requests
        if requests.client != ObjectClient.CONNECTOR or requests.read_bytes < LARGE_BYTES:
            return requests.content_seconds
        latency = requests.latency(0.5, of_reads=False) or _USUAL_LATENCY_SECONDS
        return requests.content_seconds + max(requests.read_answer_seconds - requests.reads * latency, 0)

    def _evidence(self) -> list[str]:
        requests = self._requests
        if not requests.seconds:
            return [f"the job waited for {self._mount}, and no request ended meanwhile"]
        made = f"{plural(requests.reads, 'read')} of {format_size(requests.read_bytes)} on average"
        if lookups := round(requests.count - requests.reads):
            made += f" and {plural(lookups, 'lookup')}"
        rate = format_rate(self._bytes_per_second)
        lines = [f"{made} went to {self._mount}, {figure(self._in_flight)} at a time, for {rate} in all"]
        median, p99 = (requests.latency(fraction, of_reads=requests.reads > 0) for fraction in (0.5, 0.99))
        if median is not None and p99 is not None:
            content = format_share(ratio(self._content_seconds(), requests.seconds))
            lines.append(
                f"an answer took {format_duration(median)} (p99 {format_duration(p99)}), and {content} of the "
                "requests' time went into receiving their content"
            )
        if requests.throttled >= 0.5:
            throttled = f"the store throttled {plural(requests.throttled, 'attempt')} with 503 or 429"
            lines.append(f"{throttled}, {format_share(self._throttled_fraction)} of all")
        if requests.failed >= 0.5:
            lines.append(f"{plural(requests.failed, 'request')} ended in an error, such as a missing object")
        return lines

    def _against_throttling(self) -> str:
        options = [self._staging(waits_for_answers=True), self._larger_requests()]
        options.append("spread the objects over more prefixes, which S3 limits separately (rewrites the dataset)")
        return f"The store refuses requests at this rate, so more workers will not help: {_either(options)}."

    def _against_bandwidth(self) -> str:
        options = [self._staging(waits_for_answers=False)]
        options.append("read fewer bytes (compress or pre-resize, which costs CPU or quality)")
        options.append("get a faster path to the store")
        workers = "More workers will not help." if self._path.full else "More workers help only if the path has room."
        return f"The wait is for bytes: {_either(options)}. {workers}"

    def _against_idling(self) -> str:
        options = [self._more_in_flight(), self._staging(waits_for_answers=True)]
        return f"So few requests leave the path idle: {_either(options)}. If the rate does not rise, the path is full."

    def _against_latency(self) -> str:
        options = [self._staging(waits_for_answers=True), self._larger_requests(), self._more_in_flight()]
        return f"Each request pays the store's full latency: {_either(options)}."

    def _larger_requests(self) -> str | None:
        if self._requests.read_bytes >= 8 * LARGE_BYTES:
            return None
        return "read several MB at a time, from shards or larger ranges (coarsens the shuffle)"

    def _more_in_flight(self) -> str:
        advice = worker_advice(self._breakdown, self._node)
        if self._requests.client != ObjectClient.PIPE:
            return advice
        if "num_workers" in advice:
            return f"{advice}, with at least as many shards"
        return "download the next shards in the background (a code change)"

    def _staging(self, *, waits_for_answers: bool) -> str | None:
        if self._cache:
            return _for_staged(self._cache, waits_for_answers=waits_for_answers)
        if not self._should_stage:
            return None
        quoted = shlex.quote(self._mount)
        command = f"`iostall run --stage {quoted}`"
        if waits_for_answers:  # each check at the store would wait for an answer too
            command = f"`iostall run --stage {quoted} --stage-immutable` if what the job reads there does not change"
        return f"stage the data, which is read more than once, with {command} (costs local space)"


def _cache_of(use: staging.CacheUse | None, mount: str) -> Record | None:
    """The cache's counters, if the job stages some of the bucket."""
    if use and any(staging.lies_in(source, mount) for source in use.record["sources"]):
        return use.record
    return None


def _for_staged(cache: Record, *, waits_for_answers: bool) -> str | None:
    if cache["refusals"]:
        return "give the cache more room with --stage-size"
    if not cache["hit_bytes"] + cache["missed_bytes"] + cache["passed_bytes"]:
        return "give --stage the prefix that the job reads"
    if waits_for_answers and not cache.get("immutable") and cache["hit_bytes"]:
        return "add --stage-immutable if the data does not change, since each read is now checked at the store"
    if cache["missed_bytes"]:
        return "let the cache go on filling, since it serves an object from its second read on"
    return None


def _either(options: list[str | None]) -> str:
    return ", or ".join(filter(None, options))
