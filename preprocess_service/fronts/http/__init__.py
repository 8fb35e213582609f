"""The HTTP front. Each dialect is a translation onto the pipeline."""
