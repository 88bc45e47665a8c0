"""Background reads into the stage's cache, under the limits that flushes obey."""
