"""Decodes images, audio and video, and makes of them what the model's encoder reads."""
