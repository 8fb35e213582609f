"""`tandem batch`: command -> ledger (what is missing) -> runner -> lines (a request, and its result)."""
