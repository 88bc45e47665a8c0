"""Parsers of what other tools print, as people save it."""
