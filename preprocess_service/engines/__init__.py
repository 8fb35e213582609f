"""The links to engines: routing, relaying and failover."""
