"""The tracer and its hooks. It runs inside the job, under the rules of ``inject``."""
