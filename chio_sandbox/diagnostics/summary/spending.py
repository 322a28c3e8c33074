"""What the summary says of money."""

from collections.abc import Iterator

from chio_sandbox.config import units
from chio_sandbox.kernel import money
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.text import plural, shown


def ending(spec: RunSpec, outcome: Outcome) -> str:
    """How the budget stopped the work, and the remedy."""
    spending = outcome.tally.spending
    use = "use a new grant that has" if spec.token and not spec.parent_run else "run with"
    capped = cap_remedy(spec, "budget")
    if need := spending.first_need:
        least, enough, total = (-(-each // money.PER_CENT) for each in (*need[:2], need.enough + outcome.spent))
        ample = f", and {units.show_money(enough)} for a reply of ample length" if enough != least else ""
        # A budget that is large enough by itself has gone to other runs, or to shares.
        budget = f"at least --budget {money.as_text(total * money.PER_CENT)}"
        return (
            f"the budget can't hold the first call, whose worst case needs {units.show_money(least)} free{ample}; "
        ) + (capped or f"{use} {budget if total > (spec.budget_cents or 0) else 'a higher --budget'}")
    deeds = [
        *([f"cut {_replies(spending.cuts['budget'])} short"] if "budget" in spending.cuts else []),
        *([f"refused {plural(spending.refused, 'call')}"] if spending.refused else []),
        *([f"stopped {plural(spending.stopped_subworkers, 'sub-worker')}"] if spending.stopped_subworkers else []),
    ]
    if not deeds:
        return (
            f"{_replies(spending.cuts['default'])} stopped at the cap that the budget puts on a request with none; "
            "raise max_output_tokens in the route's settings"
        )
    theirs = ", or have the coordinator pass on more" if spending.stopped_subworkers else ""
    remedy = capped or f"{use} a higher --budget"
    return f"the budget {' and '.join(deeds)}, so the work may be unfinished; {remedy}{theirs}"


def cap_remedy(spec: RunSpec, name: str) -> str | None:
    """For a bound that settings put on a run under a fleet grant. A coordinator is told of no host path."""
    if spec.parent_run or not (cap := spec.caps.get(name)):
        return None
    also = "" if name == "expires" else ", unless 'chioctl grants' shows that the grant itself has run out"
    return f"{shown(cap.origin)} limits a run's {name} to {units.show_setting(name, cap.most)}, so raise that{also}"


def lines(spec: RunSpec, outcome: Outcome) -> Iterator[str]:
    spending = outcome.tally.spending
    of_budget = "" if spec.budget_cents is None else f" of {units.show_money(spec.budget_cents)}"
    of_budget += f", and {units.show_money(spending.added_cents)} that was added" if spending.added_cents else ""
    yield f"spent USD {money.as_text(outcome.spent)}{of_budget}"
    if spending.assumed:
        yield (
            f"USD {money.as_text(spending.assumed)} of that is assumed, since the provider did not report the whole "
            f"cost of {plural(spending.assumed_calls, 'call')}; its bill may be lower"
        )
    if spending.stopped_work and outcome.ended_by != "budget":
        yield ending(spec, outcome)


def _replies(count: int) -> str:
    return "1 reply" if count == 1 else f"{count:,} replies"
