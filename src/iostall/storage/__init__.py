"""Access to shared storage: the ``Backend`` interface, and its implementation for mounted file systems."""
