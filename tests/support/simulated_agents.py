"""Many nodes' claims on one real server. Each job's checkpoint is done when all of its nodes have written."""

import heapq
import random
import time
from collections import Counter

from iostall.pacing.slots import Slot, connect


def simulate(url, *, jobs, nodes, limit, write_seconds, lease_seconds, checkpoints=2, deaths=1):
    """One thread plays all nodes, so it knows exactly who writes at any moment."""
    client = connect(url)
    generator = random.Random(0)
    started = time.monotonic()
    due = []
    slots = {}
    writing_until = {}
    nodes_left = Counter()
    finished = {job: [] for job in range(jobs)}
    dead = {}
    back_seconds = []
    most_writers = 0
    most_half_done = 0

    def begin(job):
        nodes_left[job] = nodes
        for node in range(nodes):
            slots[job, node] = Slot(client, "target", f"{job}-{len(finished[job])}", limit, lease_seconds)
            heapq.heappush(due, (time.monotonic() + generator.uniform(0, write_seconds), (job, node)))

    for job in range(jobs):
        begin(job)
    while due:
        moment, agent = heapq.heappop(due)
        time.sleep(max(0, moment - time.monotonic()))
        job = agent[0]
        now = time.monotonic()
        if now >= writing_until.get(agent, float("inf")):
            del writing_until[agent]
            slots[agent].release()
            nodes_left[job] -= 1
            if not nodes_left[job]:
                finished[job].append(now - started)
                if len(finished[job]) < checkpoints:
                    begin(job)
            continue
        answer = slots[agent].hold()
        pause = write_seconds / 4
        if not answer.granted:
            writing_until.pop(agent, None)
        elif agent not in writing_until and len(dead) + len(back_seconds) < deaths and nodes_left[job] < nodes / 2:
            dead[agent] = now  # its successor knows nothing of the lease
            slots[agent] = Slot(client, "target", f"{job}-{len(finished[job])}", limit, lease_seconds)
        else:
            writing_until.setdefault(agent, now + write_seconds)
            writing = [other for other in writing_until if slots[other].is_held]
            most_writers = max(most_writers, len(writing))
            most_half_done = max(most_half_done, sum(0 < n < nodes for n in nodes_left.values()))
            if len(writing) == limit:  # so no slot is left with the dead
                back_seconds += [now - died for died in dead.values()]
                dead.clear()
        heapq.heappush(due, (now + (pause if answer.granted else answer.retry_seconds), agent))
    return {
        "most_writers": most_writers,
        "most_half_done": most_half_done,
        "finished": finished,
        "back_seconds": back_seconds,
    }
