"""The checks that measure or judge outside the training process. None imports PyTorch."""
