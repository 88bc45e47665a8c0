"""Runs a job under the recorder."""
