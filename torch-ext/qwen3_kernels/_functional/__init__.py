"""The operations: thin and typed."""
