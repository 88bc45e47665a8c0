"""Live sources. They read /proc and /sys, and never a mount that the job uses."""
