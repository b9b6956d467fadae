"""Special functions: tail probabilities, on the device where that can be."""
