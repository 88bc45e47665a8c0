"""What `iostall isolate` does inside the job: it bounds it, guards the user's files, and replays batches."""
