"""The model broker: it holds the keys, and bounds the cost of each call before the call is made."""
