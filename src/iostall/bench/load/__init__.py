"""Storage load, which always runs in processes of its own."""
