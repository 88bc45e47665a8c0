"""The table that every benchmark prints, and how its parts are chosen."""

import statistics
import sys

missed = []


def mark_target(what, target, is_met):
    """Returns the target's cell. A missed target is marked there, and added to ``missed``."""
    if is_met:
        return target
    missed.append(what)
    return f"{target} (**missed**)"


def show(what, measured, target, is_met):
    print(f"| {what} | {measured} | {mark_target(what, target, is_met)} |", flush=True)


def ratios(ours, theirs):
    """Returns the median ratio of paired runs, and that median as text with the range."""
    quotients = sorted(own / peer for own, peer in zip(ours, theirs, strict=True))
    median = statistics.median(quotients)
    return median, f"{median:.2f} ({quotients[0]:.2f} to {quotients[-1]:.2f})"


def chosen(parts, usage):
    """Returns the parts named on the command line, or all of them, and prints the table's head."""
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"no benchmark is called {unknown.pop()}\n{usage}")
    print("| | Measured | Target |\n|---|---|---|", flush=True)
    return [by_name[name] for name in sys.argv[1:] or by_name]
