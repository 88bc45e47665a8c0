"""What `watch --listen` serves. The names of the metrics are public."""
