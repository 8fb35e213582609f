"""Transcription: languages, windows and timestamps."""
