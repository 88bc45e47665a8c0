"""Pure functions from facts to outcomes. What a check cannot see it reports as missing."""
