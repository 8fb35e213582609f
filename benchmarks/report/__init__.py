"""Turns the results file into the tables and the plot of the docs."""
