"""chio-run and chioctl: parsing and printing only."""
