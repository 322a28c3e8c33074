"""The ledger's tables, in the schema `chio`. Those that SQLite has too take the same statements."""

from collections.abc import Sequence

Statement = tuple[str, Sequence[object]]

VERSION = 1

CREATION = f"""
CREATE SCHEMA IF NOT EXISTS chio;
CREATE TABLE ledger (version INTEGER NOT NULL, id TEXT NOT NULL);
INSERT INTO ledger VALUES ({VERSION}, gen_random_uuid());

CREATE TABLE grants (
    id TEXT PRIMARY KEY, token TEXT NOT NULL, parent TEXT, share INTEGER, expires_at BIGINT,
    revoked_at BIGINT, revoked_by TEXT, run TEXT, rowid BIGINT GENERATED ALWAYS AS IDENTITY);
CREATE INDEX ON grants (parent);
CREATE TABLE accounts (public_key TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL, hosts TEXT, profile TEXT);
CREATE TABLE counts (counter TEXT PRIMARY KEY, used BIGINT NOT NULL);
CREATE TABLE holds (counter TEXT, run TEXT, id TEXT, PRIMARY KEY (run, id, counter));
CREATE INDEX ON holds (counter);

CREATE TABLE changes (number BIGINT PRIMARY KEY, subject TEXT NOT NULL);
CREATE TABLE leases (
    run TEXT PRIMARY KEY, root TEXT NOT NULL, fork TEXT, site TEXT, until TIMESTAMPTZ,
    last_hold TEXT, charged BIGINT NOT NULL);
CREATE INDEX ON leases (site);
CREATE INDEX ON leases (root);

CREATE TABLE machines (
    key TEXT PRIMARY KEY, name TEXT NOT NULL, joined_at BIGINT NOT NULL, removed_at BIGINT,
    rowid BIGINT GENERATED ALWAYS AS IDENTITY);
CREATE UNIQUE INDEX ON machines (name) WHERE removed_at IS NULL;
CREATE TABLE checkpoints (
    run TEXT COLLATE "C", machine TEXT, receipts BIGINT, head TEXT NOT NULL, is_last BOOLEAN,
    PRIMARY KEY (run, machine, receipts, is_last));
CREATE INDEX ON checkpoints (machine)
"""

LOCK = "SELECT 1 FROM pg_advisory_xact_lock(hashtextextended(?, 0))"
LEASE_END = "now() + interval '15 seconds'"  # by the server's clock, and well after a run that is cut off has stopped
