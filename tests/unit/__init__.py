"""Quick tests, in a folder for each package of the source. They start no training job and need no PyTorch."""
