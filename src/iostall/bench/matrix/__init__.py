"""Collectives against storage traffic: the trials, the gate, and the search for a policy."""
