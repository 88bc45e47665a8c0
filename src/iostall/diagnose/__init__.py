"""From a recording to a verdict. It reads nothing else, so it replays anywhere."""
