"""Many nodes' claims on one real server. Each job's checkpoint is done when all of its nodes have written."""

import heapq
import random
import time
from collections import Counter

from iostall.pacing.slots import Slot, connect


def simulate(url, *, jobs, nodes, limit, write_seconds, lease_seconds, checkpoints=2, deaths=1):
    """One thread plays all nodes, so it knows exactly who writes at any moment."""
    client, chance, started = connect(url), random.Random(0), time.monotonic()
    due, slots, until, left = [], {}, {}, Counter()
    finished, dead, back_seconds, most, most_open = {job: [] for job in range(jobs)}, {}, [], 0, 0

    def begin(job):
        left[job] = nodes
        for node in range(nodes):
            slots[job, node] = Slot(client, "target", f"{job}-{len(finished[job])}", limit, lease_seconds)
            heapq.heappush(due, (time.monotonic() + chance.uniform(0, write_seconds), (job, node)))

    for job in range(jobs):
        begin(job)
    while due:
        moment, agent = heapq.heappop(due)
        time.sleep(max(0, moment - time.monotonic()))
        job, now = agent[0], time.monotonic()
        if now >= until.get(agent, float("inf")):
            del until[agent]
            slots[agent].release()
            left[job] -= 1
            if not left[job]:
                finished[job].append(now - started)
                if len(finished[job]) < checkpoints:
                    begin(job)
            continue
        answer, pause = slots[agent].hold(), write_seconds / 4
        if not answer.granted:
            until.pop(agent, None)
        elif agent not in until and len(dead) + len(back_seconds) < deaths and left[job] < nodes / 2:
            dead[agent] = now  # its successor knows nothing of the lease
            slots[agent] = Slot(client, "target", f"{job}-{len(finished[job])}", limit, lease_seconds)
        else:
            until.setdefault(agent, now + write_seconds)
            writing = [one for one in until if slots[one].is_held]
            most, most_open = max(most, len(writing)), max(most_open, sum(0 < n < nodes for n in left.values()))
            if len(writing) == limit:  # so no slot is left with the dead
                back_seconds += [now - died for died in dead.values()]
                dead.clear()
        heapq.heappush(due, (now + (pause if answer.granted else answer.retry_seconds), agent))
    return {"most_writers": most, "most_half_done": most_open, "finished": finished, "back_seconds": back_seconds}
