"""From the recording of a probe to its knees and what they mean. It needs nothing else, so it replays anywhere."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, TypeVar

from iostall.bench.probe.fio_jobs import job_file
from iostall.bench.probe.result import Gpu, Job, Knee, Link, Point, Probe
from iostall.bench.recorded import Recorded, member
from iostall.bench.requests import MOST_CACHED
from iostall.units import format_duration, format_rate, format_size, plural, spell_size

T = TypeVar("T", Point, Job, Link, Gpu)
_NEARLY_ALL = 0.9
_SLOW_LINK = 0.7  # of the median


def evaluate_probe(recorded: Recorded) -> Probe:
    part, path = recorded.parts[0], recorded.last("bench")["path"]
    topology, sections = member(part)["topology"], dict[str, list[dict[str, Any]]]()
    for record in part.records("probe"):
        sections.setdefault(record["section"], []).append(record["result"])

    def read(kind: type[T], section: str) -> list[T]:
        return [kind(*(one.get(field.name) for field in fields(kind))) for one in sections.get(section, [])]  # type: ignore[arg-type]

    sweep, size = sections.get("sweep", [{}])[0], sections.get("files", [{}])[0].get("working_set_bytes")
    points, links = read(Point, "point"), read(Link, "link")
    job, gpu = next(iter(read(Job, "job")), None), next(iter(read(Gpu, "gpu")), None)
    knees = [find_knee(list(same)) for _, same in itertools.groupby(points, lambda p: (p.operation, p.request_bytes))]
    stopped = recorded.last("stopped").get("reason") or (None if part.finished else "the recording ends early")
    direct = bool(sweep.get("direct"))
    in_memory = topology["in_memory"] or any((point.cached_fraction or 0) > MOST_CACHED for point in points)
    findings = ["reads were served from memory, so they say nothing about storage"] * in_memory
    findings += ["the file system refuses direct I/O, so the page cache was in the path"] * (not direct)
    findings += [*_on_knees(knees), *_on_job(job, points, knees), *_on_network(links, knees, topology["remote"])]
    findings += [*_on_gpu(gpu), *(record["text"] for record in part.records("caveat"))]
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
    """Of one request size, by rising depth: the first that has nine tenths of the plateau.

    The plateau is the mean of the two best points, so that one lucky second cannot move the knee.
    """
    best = sorted(points, key=lambda point: point.bytes_per_second)[-2:]
    plateau = statistics.mean(point.bytes_per_second for point in best)
    knee = next(point for point in points if point.bytes_per_second >= _NEARLY_ALL * plateau)
    rising = len(points) == 1 or (
        best[1] is points[-1] and best[0].bytes_per_second < _NEARLY_ALL * best[1].bytes_per_second
    )
    knee = points[-1] if rising else knee
    limited = any(point.engine_limited for point in points if point.depth >= knee.depth)
    depth = None if rising else knee.depth
    return Knee(knee.operation, knee.request_bytes, depth, knee.bytes_per_second, knee.p50_seconds, limited)


def _on_knees(knees: list[Knee]) -> Iterator[str]:
    if limited := [f"{spell_size(knee.request_bytes)} {knee.operation}s" for knee in knees if knee.engine_limited]:
        yield (
            f"for {', '.join(limited)} the built-in engine was itself the limit, and the storage may do more; "
            "measure with --engine fio"
        )


def _on_job(job: Job | None, points: list[Point], knees: list[Knee]) -> Iterator[str]:
    if not job:
        return
    same = [one for one in points if (one.operation, one.request_bytes) == ("read", job.request_bytes)]
    own = next((point for point in same if point.depth == job.depth), None)
    knee = next((one for one in knees if (one.operation, one.request_bytes) == ("read", job.request_bytes)), None)
    if not own or not knee:
        return
    line = f"a rank of the job keeps {plural(job.depth, 'read')} of {spell_size(job.request_bytes)} in flight"
    line += f", which gets {format_rate(own.bytes_per_second)} here"
    if job.bytes_per_second:
        line += f", and needs {format_rate(job.bytes_per_second)}"
    if own.bytes_per_second >= (job.bytes_per_second or float("inf")):
        yield f"{line}: enough for one rank alone"
    elif own.bytes_per_second < _NEARLY_ALL * knee.bytes_per_second:
        yield f"{line}: that is below the knee, and more workers would get {format_rate(knee.bytes_per_second)}"
    else:
        remedy = "read larger pieces, or stage the data with --stage-immutable"
        yield f"{line}: that is at the knee, so more workers buy only latency; {remedy}"


def _on_network(links: list[Link], knees: list[Knee], remote: bool) -> Iterator[str]:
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
        storage, trip = max(knee.bytes_per_second for knee in knees), links[0].round_trip_p50_seconds or 0
        line = f"between nodes TCP carries {format_rate(usual)} ({format_duration(trip)} there and back)"
        line += f", and the storage gives {format_rate(storage)}"
        if storage > usual / _SLOW_LINK:
            yield f"{line}: it must take another path, or RDMA; --interface names the one to test"
        elif storage > 0.85 * usual:
            yield f"{line}: the network is the limit"
        else:
            yield f"{line}: the limit is the storage or its uplink, not the nodes' links"


def _on_gpu(gpu: Gpu | None) -> Iterator[str]:
    if not gpu:
        return
    if gpu.pinned_bytes_per_second and gpu.pageable_bytes_per_second:
        yield f"pinned memory copies {gpu.pinned_bytes_per_second / gpu.pageable_bytes_per_second:.1f} times as fast"
    if gpu.direct_bytes_per_second and gpu.bounce_bytes_per_second:
        factor = gpu.direct_bytes_per_second / gpu.bounce_bytes_per_second
        yield f"GPUDirect Storage reads {factor:.1f} times as fast as bounce buffers"
    if gpu.problem:
        yield f"GPU: {gpu.problem}"
