"""The run's grant as a tree: its ancestors above it, and below it what was delegated, each with its runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from chio_sandbox.errors import AuthorityError
from chio_sandbox.kernel import money
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import lineage
from chio_sandbox.kernel.tokens.lineage import Lineage
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.records import bundles, grant_facts
from chio_sandbox.records.bundled_runs import Bundle
from chio_sandbox.records.report.activity import Activity
from chio_sandbox.records.report.formats import dollars, moment
from chio_sandbox.records.verified_runs import PastRun
from chio_sandbox.store.store import Store
from chio_sandbox.text import plural

_MAX_CHILDREN = 100


class GrantNode(Struct):
    id: str
    runs: list[PastRun]
    problem: str | None = None  # why it does not verify; it then has no facts or terms
    facts: Json = {}
    terms: list[str] = []
    children: list["GrantNode"] = []
    left_out: int = 0  # further children


class StoredGrants:
    def __init__(self, store: Store) -> None:
        self._store = store

    def verified(self, token: Json) -> Lineage:
        return stored_grants.verified(self._store, token)

    def facts(self, token: Json, runs: Sequence[PastRun]) -> Json:
        record = self._store.registry.grant(token["id"])
        revocation = record and record.revoked_at and f"revoked by {record.revoked_by} at {moment(record.revoked_at)}"
        return grant_facts.of(self._store, self.verified(token)) | {"revocation": revocation}

    def children(self, grant: str) -> list[Json]:
        return [record.token for record in self._store.registry.children(grant)]


class BundledGrants:
    """A bundle has no ledger, so it doesn't say how much of a grant is used."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._tokens = {run.launch["grant"]["id"]: run.launch["grant"] for run in bundle.runs if run.launch}
        self._tokens |= bundle.tokens
        self._children = defaultdict(list)
        for token in self._tokens.values():
            for link in token.get("delegation_chain", ())[-1:]:
                self._children[link["capability_id"]].append(token)

    def verified(self, token: Json) -> Lineage:
        added = {each["grant"]["id"]: each["grant"] for run in self._bundle.runs for each in run.added.values()}
        issuers = bundles.issuers(self._bundle.key, self._tokens.values(), str(token.get("id")))
        return lineage.verify(token, issuers, lambda name: self._tokens.get(name) or added.get(name))

    def facts(self, token: Json, runs: Sequence[PastRun]) -> Json:
        revoked_at = self._bundle.revoked_at.get(token["id"])
        known = {
            "agent": runs[0].agent if runs else None,
            "revocation": revoked_at and f"revoked at {moment(revoked_at)}",
        }
        return grant_facts.stated(self.verified(token)) | known

    def children(self, grant: str) -> list[Json]:
        return self._children.pop(grant, [])  # once each, so that forged links can't make a circle


def grant_tree(grants: StoredGrants | BundledGrants, runs: Sequence[PastRun], activity: Activity) -> GrantNode | None:
    """None if the first run's grant is unknown or does not verify."""
    runs_under = defaultdict(list)
    servers_of = defaultdict(list)  # a confined tool server's grant is not delegated from the run's
    for run in runs:
        if "serves" in run.launch:
            servers_of[run.parent].append(run.launch["grant"])
        runs_under[run.launch.get("grant", {}).get("id")].append(run)

    def node_of(token: Json, *way_down: Json) -> GrantNode:
        node = GrantNode(token["id"], runs_under.get(token["id"], []))
        try:
            node.facts = grants.facts(token, node.runs)
            node.terms = list(_terms(node, activity))
        except AuthorityError as error:
            node.problem = str(error)
        if way_down:
            node.children = [node_of(*way_down)]
        else:
            children = grants.children(node.id) + [each["grant"] for run in node.runs for each in run.added.values()]
            children += [grant for run in node.runs for grant in servers_of.pop(run.id, ())]
            children.sort(key=lambda child: child["id"] not in runs_under)
            node.children = [node_of(child) for child in children[:_MAX_CHILDREN]]
            node.left_out = len(children) - len(node.children)
        return node

    try:
        return node_of(*(each.wire for each in grants.verified(runs[0].launch.get("grant", {}))))
    except AuthorityError:
        return None


def _terms(node: GrantNode, activity: Activity) -> Iterator[str]:
    facts = node.facts
    if facts["fleet"] and not facts["parent"]:
        yield "a fleet grant, whose budget and calls other projects share"
    if facts["added_to"]:
        yield f"added during the run at {moment(facts['issued_at'])}"
    if any("serves" in run.launch for run in node.runs):
        yield "a tool server's own grant, which may be wider"
    yield f"for {grant_facts.in_words(facts['expires_at'] - facts['issued_at'])}"
    if facts["budget"] is not None:
        spent = f"{dollars(money.from_text(facts['spent']))} of" if "spent" in facts else "up to"
        yield f"{spent} ${facts['budget']}"
    if facts["max_calls"] is not None:
        used = f"{facts['calls_used']:,} of" if "calls_used" in facts else "up to"
        yield f"{used} {plural(facts['max_calls'], 'call')}"
    if facts["share_bps"]:
        yield f"a share of {facts['share_bps'] / 100:g}%"
    if facts["requires_proof"]:
        yield "each call proven"
    if facts["revocation"]:
        # Every sub-worker's grant is revoked when it ends, so say so only if the revocation is what ended it.
        endings = [activity.totals[run.id].ending for run in node.runs if run.parent]
        if not endings or any(ending and ending[1] == "revocation" for ending in endings):
            yield facts["revocation"]
