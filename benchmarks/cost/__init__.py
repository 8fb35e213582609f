"""What one request at its limits costs the server, and everyone else."""
