"""What an agent is bound to."""

import time
from collections.abc import Iterator

from chio_sandbox.config import units
from chio_sandbox.diagnostics.describe import program_rows, table
from chio_sandbox.kernel import profiles
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.checks import Judge
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.records import grant_facts
from chio_sandbox.store.store import Store


def of(store: Store, spec: RunSpec, judge: Judge) -> Json:
    account = judge.account_of(judge.caller)
    if account is None and judge.policy.membership:  # it acts for an agent of another machine
        account = judge.account_of(judge.token.subject)
    account = account or Account(spec.agent)
    known = judge.policy.profiles
    return {
        "agent": spec.agent,
        "did": f"did:chio:{judge.caller}",
        "role": account.role,
        "hosts": None if account.hosts is None else list(account.hosts),
        "computer": spec.workspace,
        "fork": spec.fork,
        "profiles": {name: sorted(known[name]) if name in known else None for name in judge.profile_names},
        "programs": judge.program_lists,
        "gate": {tier: profiles.verdict_on(tier, spec.gate) for tier in profiles.TIERS},
        "guards": [*spec.guards, *(rule.name for rule in spec.rules)],
        "consents": [
            {
                "resource": each.resource,
                "person": each.person,
                "given": judge.consents.objection(each.resource, time.time()) is None,
            }
            for each in spec.private
        ],
        "grant": grant_facts.of(store, judge.lineage) if judge.lineage else None,
        "run_caps": {name: units.show_setting(name, cap.most) for name, cap in spec.caps.items()},
        "added": [grant_facts.of(store, (each,)) for each in judge.further if each.token.id not in judge.used_up],
        "ended": judge.ended and judge.ended.reason,
    }


def lines(bound: Json) -> Iterator[str]:
    is_anywhere = bound["hosts"] is None or bound["role"] != "user"
    grant = dict(grant_facts.rows(bound["grant"])) if bound["grant"] else {}
    short = grant_facts.short_identity(bound["did"].rpartition(":")[2])
    sections = {
        "agent": [f"{bound['agent']}, {bound['did']} ({short})"],
        "role": [bound["role"]],
        "hosts": ["any computer"] if is_anywhere else bound["hosts"] or ["none"],
        "computer": [bound["computer"] + (f", fork {bound['fork']}" if bound["fork"] else "")],
        "profile": [
            f"{name}: {'unknown, so it allows nothing' if tools is None else ', '.join(tools) or 'no tools'}"
            for name, tools in bound["profiles"].items()
        ]
        or ["none"],
        "programs": program_rows(bound["programs"]),
        "gate": [", ".join(f"{tier} {verdict}" for tier, verdict in bound["gate"].items())],
        "guards": [", ".join(bound["guards"]) or "none"],
        "consent": [
            f"{each['resource']}: {each['person']} has {'' if each['given'] else 'not '}given it"
            for each in bound["consents"]
        ],
        **{label: rows for label, rows in grant.items() if label not in ("to", "on")},
        "each run": [f"{name} at most {most}" for name, most in bound["run_caps"].items()],
        "added": [
            f"{name} {', '.join(operations)}"
            + (f", USD {each['budget']}" if each["budget"] and "invoke" in operations else "")
            for each in bound["added"]
            for name, operations in each["resources"].items()
        ],
        "refused": [bound["ended"]] if bound["ended"] else [],
    }
    return table(sections.items())
