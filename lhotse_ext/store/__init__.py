"""The one owner of a stored dataset. No other package knows what its folder looks like."""
