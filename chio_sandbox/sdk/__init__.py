"""Configuration, and the operations that the command line offers."""
