"""Files, processes and links of the operating system, with nothing of training in them."""
