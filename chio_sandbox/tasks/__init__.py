"""Many tasks under one fleet grant, on a Ray cluster."""
