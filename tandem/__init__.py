"""What both services and the client share: stubs, errors, server plumbing and the `tandem` command."""
