"""The decisive experiment: one job as it is, on local data, and on batches from memory."""
