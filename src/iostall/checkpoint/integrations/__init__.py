"""The plug-ins by which DCP and Lightning save through a Checkpointer."""
