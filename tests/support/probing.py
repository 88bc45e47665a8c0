"""Options for a short `iostall probe`."""

SMALL = ["--sizes", "64KiB", "--depths", "1,4", "--time", "0.2s", "--size", "8MiB", "--json", "-o", "rec"]
