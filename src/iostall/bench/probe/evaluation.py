"""From the recording of a probe to its knees and what they mean. It needs nothing else, so it replays anywhere."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, TypeVar

from iostall.bench.probe.fio_jobs import job_file
from iostall.bench.probe.result import Gpu, Job, Knee, Link, Point, Probe
from iostall.bench.recorded import Recorded, member
from iostall.bench.requests import MAX_CACHED_FRACTION
from iostall.units import format_duration, format_rate, format_size, plural, spell_size

T = TypeVar("T", Point, Job, Link, Gpu)
_KNEE_FRACTION = 0.9
_SLOW_LINK = 0.7  # of the median


def evaluate_probe(recorded: Recorded) -> Probe:
    part = recorded.parts[0]
    path = recorded.last("bench")["path"]
    topology = member(part)["topology"]
    sections: dict[str, list[dict[str, Any]]] = {}
    for record in part.records("probe"):
        sections.setdefault(record["section"], []).append(record["result"])

    def read(kind: type[T], section: str) -> list[T]:
        found = []
        for result in sections.get(section, []):
            values: list[Any] = [result.get(field.name) for field in fields(kind)]
            found.append(kind(*values))
        return found

    sweep = sections.get("sweep", [{}])[0]
    size = sections.get("files", [{}])[0].get("working_set_bytes")
    points = read(Point, "point")
    links = read(Link, "link")
    job = next(iter(read(Job, "job")), None)
    gpu = next(iter(read(Gpu, "gpu")), None)
    knees = [find_knee(list(same)) for _, same in itertools.groupby(points, lambda p: (p.operation, p.request_bytes))]
    stopped = recorded.last("stopped").get("reason") or None
    if not stopped and not part.finished:
        stopped = "the recording ends early"
    direct = bool(sweep.get("direct"))
    in_memory = topology["in_memory"] or any((point.cached_fraction or 0) > MAX_CACHED_FRACTION for point in points)
    findings = []
    if in_memory:
        findings.append("reads were served from memory, so they say nothing about storage")
    if not direct:
        findings.append("the file system refuses direct I/O, so the page cache was in the path")
    findings += [
        *_knee_findings(knees),
        *_job_findings(job, points, knees),
        *_network_findings(links, knees, topology["remote"]),
    ]
    findings += [*_gpu_findings(gpu), *(record["text"] for record in part.records("caveat"))]
    if size and topology["remote"]:
        findings.append(f"the server's cache cannot be seen, and may hold all {format_size(size)} (--size)")
    return Probe(
        path=path,
        mount=topology["mount"],
        fstype=topology["fstype"],
        source=topology["source"],
        host=part.host,
        started_unix_seconds=part.extent[0],
        wall_seconds=part.extent[1] - part.extent[0],
        engine=sweep.get("engine", "built-in"),
        direct=direct,
        working_set_bytes=size,
        measurable=bool(points) and not stopped and not in_memory,
        stopped=stopped,
        points=points,
        knees=knees,
        job=job,
        network=links,
        gpu=gpu,
        findings=findings,
        fio_job=job_file(path, points, size or 0, sweep.get("seconds", 1), direct),
    )


def find_knee(points: list[Point]) -> Knee:
    """Among the points of one request size, by rising depth, find the first with nine tenths of the plateau.

    The plateau is the mean of the two best points, so that one lucky second cannot move the knee.
    """
    best = sorted(points, key=lambda point: point.bytes_per_second)[-2:]
    plateau = statistics.mean(point.bytes_per_second for point in best)
    knee = next(point for point in points if point.bytes_per_second >= _KNEE_FRACTION * plateau)
    rising = len(points) == 1 or (
        best[1] is points[-1] and best[0].bytes_per_second < _KNEE_FRACTION * best[1].bytes_per_second
    )
    if rising:
        knee = points[-1]
    limited = any(point.engine_limited for point in points if point.depth >= knee.depth)
    depth = None if rising else knee.depth
    return Knee(knee.operation, knee.request_bytes, depth, knee.bytes_per_second, knee.p50_seconds, limited)


def _knee_findings(knees: list[Knee]) -> Iterator[str]:
    limited = [f"{spell_size(knee.request_bytes)} {knee.operation}s" for knee in knees if knee.engine_limited]
    if limited:
        yield (
            f"for {', '.join(limited)} the built-in engine was itself the limit, and the storage may do more; "
            "measure with --engine fio"
        )


def _job_findings(job: Job | None, points: list[Point], knees: list[Knee]) -> Iterator[str]:
    if not job:
        return
    wanted = ("read", job.request_bytes)
    same = [point for point in points if (point.operation, point.request_bytes) == wanted]
    own = next((point for point in same if point.depth == job.depth), None)
    knee = next((knee for knee in knees if (knee.operation, knee.request_bytes) == wanted), None)
    if not own or not knee:
        return
    line = f"a rank of the job keeps {plural(job.depth, 'read')} of {spell_size(job.request_bytes)} in flight"
    line += f", which gets {format_rate(own.bytes_per_second)} here"
    if job.bytes_per_second:
        line += f", and needs {format_rate(job.bytes_per_second)}"
    if own.bytes_per_second >= (job.bytes_per_second or float("inf")):
        yield f"{line}: enough for one rank alone"
    elif own.bytes_per_second < _KNEE_FRACTION * knee.bytes_per_second:
        yield f"{line}: that is below the knee, and more workers would get {format_rate(knee.bytes_per_second)}"
    else:
        remedy = "read larger pieces, or stage the data with --stage-immutable"
        yield f"{line}: that is at the knee, so more workers buy only latency; {remedy}"


def _network_findings(links: list[Link], knees: list[Knee], remote: bool) -> Iterator[str]:
    rates = [link.bytes_per_second for link in links if link.bytes_per_second]
    usual = statistics.median(rates) if rates else 0
    for link in links:
        way = f"from {link.source} to {link.destination}"
        if link.problem:
            yield f"the test {way} failed: {link.problem}"
        if link.path_mtu_bytes and link.path_mtu_bytes < (link.host_mtu_bytes or 0):
            yield (
                f"MTU mismatch: the path {way} carries {link.path_mtu_bytes} bytes, and the host sends "
                f"{link.host_mtu_bytes}; larger frames are dropped"
            )
        if link.bytes_per_second and link.bytes_per_second < _SLOW_LINK * usual:
            yield f"the path {way} carries {format_rate(link.bytes_per_second)}, and most {format_rate(usual)}"
    if usual and knees and remote:
        storage = max(knee.bytes_per_second for knee in knees)
        trip = links[0].round_trip_p50_seconds or 0
        line = f"between nodes TCP carries {format_rate(usual)} ({format_duration(trip)} there and back)"
        line += f", and the storage gives {format_rate(storage)}"
        if storage > usual / _SLOW_LINK:
            yield f"{line}: it must take another path, or RDMA; --interface names the one to test"
        elif storage > 0.85 * usual:
            yield f"{line}: the network is the limit"
        else:
            yield f"{line}: the limit is the storage or its uplink, not the nodes' links"


def _gpu_findings(gpu: Gpu | None) -> Iterator[str]:
    if not gpu:
        return
    if gpu.pinned_bytes_per_second and gpu.pageable_bytes_per_second:
        yield f"pinned memory copies {gpu.pinned_bytes_per_second / gpu.pageable_bytes_per_second:.1f} times as fast"
    if gpu.direct_bytes_per_second and gpu.bounce_bytes_per_second:
        factor = gpu.direct_bytes_per_second / gpu.bounce_bytes_per_second
        yield f"GPUDirect Storage reads {factor:.1f} times as fast as bounce buffers"
    if gpu.problem:
        yield f"GPU: {gpu.problem}"
