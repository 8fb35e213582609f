"""Code that sets up the peers or runs inside their processes, where Tandem is not installed."""
