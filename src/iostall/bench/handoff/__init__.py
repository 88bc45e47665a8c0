"""The archive for a provider."""
