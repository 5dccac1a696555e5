"""Taking calls to their outcomes, through the ledger."""
