from itertools import count

from chio_sandbox.brokers.files import pacing
from chio_sandbox.brokers.files.pacing import Pacer


class Backlog:
    def __init__(self, unsigned):
        self.unsigned = unsigned

    def sign_next(self):
        self.unsigned -= 1


def test_every_receipt_is_signed_before_the_broker_sleeps():
    backlog = Backlog(5)
    assert (Pacer(lambda: False, backlog).await_request(), backlog.unsigned) == (False, 0)


def test_a_request_goes_before_the_rest_of_the_backlog():
    backlog = Backlog(5)
    assert (Pacer(lambda: backlog.unsigned == 3, backlog).await_request(), backlog.unsigned) == (True, 3)


def test_a_worker_that_never_pauses_cannot_grow_the_backlog():
    backlog = Backlog(1000)
    assert (Pacer(lambda: True, backlog).await_request(), backlog.unsigned) == (True, 31)


def test_watching_in_vain_becomes_rare(monkeypatch):
    ticks = count()
    monkeypatch.setattr(pacing, "monotonic", lambda: next(ticks))
    pacer = Pacer(lambda: False, None)
    assert not any(pacer.await_request() for _ in range(160))
    assert next(ticks) == 2 * (4 + 9)  # each watch reads the clock twice
