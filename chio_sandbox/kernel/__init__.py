"""The capability kernel: grants, admission and receipts. No I/O: the clock and all state are handed in."""
