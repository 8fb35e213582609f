"""The engine service: schedules requests, runs the model and chooses tokens."""
