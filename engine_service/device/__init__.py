"""Work on rows of scores that never waits for the device, and the copies to and from it."""
