"""The SQLite database. `store/postgres/` runs some of the same statements."""
