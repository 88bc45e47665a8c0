"""Sees from outside what the threads of a job are blocked on."""
