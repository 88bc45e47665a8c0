"""The table that every benchmark prints, and how its parts are chosen."""

import statistics
import sys

missed = []


def show(what, measured, target, kept):
    missed.extend([what] * (not kept))
    print(f"| {what} | {measured} | {target}{'' if kept else ' (**missed**)'} |", flush=True)


def ratios(ours, theirs):
    """Of runs in pairs: the median, and how it is written with its spread."""
    each = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    return statistics.median(each), f"{statistics.median(each):.2f} ({each[0]:.2f} to {each[-1]:.2f})"


def chosen(parts, usage):
    """Those named on the command line, or all. It prints the table's head."""
    by_name = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"no benchmark is called {unknown.pop()}\n{usage}")
    print("| | Measured | Target |\n|---|---|---|", flush=True)
    return [by_name[name] for name in sys.argv[1:] or by_name]
