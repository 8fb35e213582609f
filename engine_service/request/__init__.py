"""What a strategy works with: its request, its branches, and the work that it can yield."""
