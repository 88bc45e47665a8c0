"""One path at a time: storage, the network, and the way into the GPU."""
