"""Tests on the lab's nodes. They need root."""
