"""One path on its own: the storage by request size and depth, the network, and the way into the GPU."""
