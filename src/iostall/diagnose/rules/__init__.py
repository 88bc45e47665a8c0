"""Pure functions from a rank's ledger and its node to causes, with evidence and remedies."""
