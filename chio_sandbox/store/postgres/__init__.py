"""The ledger that machines share, on PostgreSQL. It has the grants whose ids say so; the rest stays in SQLite."""
