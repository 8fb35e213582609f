"""Each API's bodies, and their translation to and from the pipeline."""
