"""Prepares images and video: one file for each family."""
