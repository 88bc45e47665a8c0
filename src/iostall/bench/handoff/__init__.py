"""One archive for a provider."""
