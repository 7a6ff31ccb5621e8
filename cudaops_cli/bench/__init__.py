"""Private. Timing the kernels beside PyTorch and the card's limits, each after a check."""
