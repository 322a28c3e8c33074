"""The socket between the supervisor and the sandbox's processes."""

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Failed, Runnable


def test_the_last_message_of_a_peer_that_left_ours_unread_arrives():
    ours, theirs = Channel.pair()
    ours.send(Runnable())
    theirs.send(failure := Failed(b"mount", 1, b"refused"))
    theirs.close()
    assert [ours.receive(), ours.receive()] == [failure, None]
    ours.close()
