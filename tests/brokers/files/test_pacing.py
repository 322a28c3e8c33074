from itertools import count

from chio_sandbox.brokers.files import pacing
from chio_sandbox.brokers.files.pacing import Pacer


class Backlog:
    def __init__(self, unsigned):
        self.unsigned = unsigned

    def sign_next(self):
        had_any = self.unsigned > 0
        self.unsigned -= had_any
        return had_any


def test_every_receipt_is_signed_before_the_broker_sleeps():
    backlog = Backlog(5)
    assert (Pacer(lambda ms: False, backlog).await_request(), backlog.unsigned) == (False, 0)


def test_a_request_goes_before_the_rest_of_the_backlog():
    backlog = Backlog(5)
    assert (Pacer(lambda ms: backlog.unsigned == 3, backlog).await_request(), backlog.unsigned) == (True, 3)


def watches_among_160_pauses(monkeypatch, seconds_for_each_yield, seconds_between=0):
    yields, clock = count(), [0.0]

    def sched_yield():
        next(yields)
        clock[0] += seconds_for_each_yield

    monkeypatch.setattr(pacing, "monotonic", lambda: clock[0])
    monkeypatch.setattr(pacing, "sched_yield", sched_yield)
    pacer = Pacer(lambda ms: False, Backlog(0))
    for _ in range(160):
        assert not pacer.await_request()
        clock[0] += seconds_between
    return next(yields)


def test_the_broker_rarely_polls_once_polling_finds_no_request(monkeypatch):
    assert watches_among_160_pauses(monkeypatch, 0.0002) == 4 + 9


def test_watching_stops_for_a_while_once_it_has_cost_the_core(monkeypatch):
    assert watches_among_160_pauses(monkeypatch, 0.003) == 1
    assert watches_among_160_pauses(monkeypatch, 60, seconds_between=1) == 4 + 9
