"""Quick tests, in a folder for each package of the source. They run no command and need no PyTorch."""
