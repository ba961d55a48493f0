"""Plumbing that knows nothing of the method. No name here is public."""
