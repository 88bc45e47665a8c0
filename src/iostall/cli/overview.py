"""The commands, and what `iostall --help` says of them. It does without Typer, which takes 100 ms to import."""

_SECTIONS = {
    "Find a stall": {
        "demo": "See it work on a small job. It needs no GPU.",
        "run": "Run a job unchanged, record it, and say why it stalled.",
        "watch": "Show a node, a process or a Slurm job live.",
        "report": "Diagnose a recording, finished or still growing.",
        "import": "Add other tools' outputs to a recording.",
    },
    "Prove it": {
        "isolate": "Find out what faster storage, or a faster loader, would buy.",
        "plan": "Work out on paper whether the storage can keep up.",
        "audit": "Check hosts and switches along the path to storage.",
        "probe": "Sweep request size and queue depth on one path.",
        "matrix": "Measure collectives against storage traffic, and tune a policy.",
        "handoff": "Pack a recording for a provider.",
        "selftest": "Test iostall itself on this hardware, against known answers.",
    },
    "Fix it": {
        "stage": "Fill, inspect and clear the node-local cache.",
        "checkpoint": "Flush, watch, verify and rehearse checkpoints.",
        "agent": "Run this user's flush agent as a service.",
        "compare": "Say what a change bought, with its uncertainty.",
    },
}
NAMES = [name for summaries in _SECTIONS.values() for name in summaries]
_OPTIONS = {
    "--version": "Show the version.",
    "--install-completion": "Install completion for the current shell.",
    "--show-completion": "Print its script instead.",
    "-h, --help": "Show this, or after a command, that command's options.",
}


def overview() -> str:
    lines = ["Usage: iostall COMMAND [ARGS]...", "", "  Find, prove and fix storage stalls in training jobs."]
    for title, summaries in {**_SECTIONS, "Options": _OPTIONS}.items():
        width = max(map(len, summaries if summaries is _OPTIONS else NAMES))
        lines += ["", f"{title}:", *(f"  {name:{width}}  {summary}" for name, summary in summaries.items())]
    return "\n".join(lines)
