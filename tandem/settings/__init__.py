"""The services' settings. Each field is a flag of the `tandem` command, and a TANDEM_ environment variable."""
