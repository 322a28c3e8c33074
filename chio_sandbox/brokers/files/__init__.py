"""The file broker: a FUSE server that is the worker's root file system."""
