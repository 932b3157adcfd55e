"""Folds observations into the state, and answers questions about it. Nothing here opens an incident."""
