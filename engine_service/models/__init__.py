"""Model families, written in the operators of `kernels.interface`."""
