"""Vectorised, threaded C++ kernels, built for this processor on first use."""
