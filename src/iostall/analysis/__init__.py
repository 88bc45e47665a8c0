"""Statistics on a recording. Times are seconds since the attempt began, by each host's own clock."""
