"""Proves that a `Program` handles its buffers soundly and cannot deadlock under NCCL's rules.

Those rules are stricter than gloo's. A rank's communication runs in the order it was launched, across all groups. A
send blocks until it is received. Messages have no tags, so they match by order. And reading split sizes blocks the
host until all that was launched before is done. A link is connected at its first use, which blocks the host until the
peer uses it too, and nothing of an exchange is launched before all its links are connected.

The proof assumes the worst of these for every action: the host stops at each transfer until it is complete. A program
that finishes so finishes under any looser timing. Collectives inside a stage need no proof, since all its ranks share
one list.
"""

from collections import deque
from collections.abc import Sequence

from shardwise.program.actions import Action, Buffer, Exchange, Joint, Link, Message, Program, Transfer, Wait


class ProgramError(Exception):
    """The program would hang, or use memory that is not there."""


def check(program: Program) -> None:
    for rank, actions in enumerate(program.actions):
        try:
            _check_buffers(actions, program.resident)
        except ProgramError as error:
            raise ProgramError(f"pipeline rank {rank}: {error}") from None
    _check_progress(program)


def _check_buffers(actions: Sequence[Action], resident: frozenset[Buffer]) -> None:
    ready = set(resident)
    arriving: set[Buffer] = set()
    running: list[Transfer] = []
    for action in actions:
        takes, reads, adds_to, gives = action.effects
        for buffer in takes + reads:
            if buffer not in ready:
                state = "before its wait" if buffer in arriving else "when it does not exist, or is already freed"
                raise ProgramError(f"{type(action).__name__} uses {buffer} {state}")
        ready.difference_update(takes)
        ready.update(adds_to)
        for buffer in gives:
            if buffer in ready or buffer in arriving:
                raise ProgramError(f"{type(action).__name__} overwrites {buffer}")
        (arriving if isinstance(action, Transfer) else ready).update(gives)
        if isinstance(action, Transfer):
            running.append(action)
        elif isinstance(action, Wait):
            if action.transfer not in running:
                raise ProgramError(f"it waits for a {type(action.transfer).__name__} that is not running")
            running.remove(action.transfer)
            arriving.difference_update(action.transfer.effects.gives)
            ready.update(action.transfer.effects.gives)
        elif isinstance(action, Joint) and (running or any(buffer.grad for buffer in ready)):
            raise ProgramError(f"{type(action).__name__} comes before every gradient is reduced")
    if running:
        raise ProgramError(f"it never waits for a {type(running[0]).__name__}")
    if ready != resident:
        raise ProgramError(f"{min(map(str, ready ^ resident))} is not left as the step found it")


class _Rank:
    """A rank's communication with other pipeline ranks, and what is still open of the first."""

    def __init__(self, index: int, actions: Sequence[Action], connected: set[Link]) -> None:
        """All ranks share `connected`."""
        self.index, self.connected = index, connected
        self.queue = deque(action for action in actions if isinstance(action, Exchange | Joint))
        self.advance()

    def advance(self) -> None:
        self.now = self.queue.popleft() if self.queue else None
        self.sends = list(self.now.sends) if isinstance(self.now, Exchange) else []
        self.receives = list(self.now.receives) if isinstance(self.now, Exchange) else []
        self.links = self.now.links(self.index) if isinstance(self.now, Exchange) else set()

    @property
    def unconnected(self) -> set[Link]:
        return self.links - self.connected

    def __str__(self) -> str:
        if self.unconnected:
            return "its first connection from rank {} to rank {}".format(*min(self.unconnected))
        if self.sends:
            return f"sending {self.sends[0].buffer} to rank {self.sends[0].peer}"
        if self.receives:
            return f"receiving {self.receives[0].buffer} from rank {self.receives[0].peer}"
        return type(self.now).__name__


def _check_progress(program: Program) -> None:
    connected = set(program.connected)
    ranks = [_Rank(index, actions, connected) for index, actions in enumerate(program.actions)]
    moved = deque(range(len(ranks)))
    while moved:
        index = moved.popleft()
        rank = ranks[index]
        if isinstance(rank.now, Joint):
            done = list(rank.now.ranks) if all(ranks[other].now == rank.now for other in rank.now.ranks) else []
        else:
            peers = {message.peer for message in rank.sends + rank.receives}
            for peer in peers:
                if met := rank.unconnected & ranks[peer].links:
                    connected |= met
                    moved.append(peer)  # which may now launch what it has for others
            for peer in (peer for peer in peers if not (rank.unconnected or ranks[peer].unconnected)):
                _deliver(ranks, index, peer)
                _deliver(ranks, peer, index)
            touched = [(i, ranks[i]) for i in {index, *peers} if isinstance(ranks[i].now, Exchange)]
            done = [i for i, each in touched if not each.sends and not each.receives]
        for each in done:
            ranks[each].advance()
        moved.extend(done)
    stuck = sorted((rank for rank in ranks if rank.now), key=lambda rank: not rank.unconnected)
    if stuck:
        raise ProgramError("deadlock: " + "; ".join(f"rank {rank.index} is stuck in {rank}" for rank in stuck[:4]))


def _deliver(ranks: list[_Rank], sender: int, receiver: int) -> None:
    def with_peer(messages: list[Message], peer: int) -> list[Message]:
        return [message for message in messages if message.peer == peer]

    sends, receives = ranks[sender].sends, ranks[receiver].receives
    for sent, expected in zip(with_peer(sends, receiver), with_peer(receives, sender), strict=False):
        if sent.buffer != expected.buffer:
            raise ProgramError(f"rank {sender} sends {sent.buffer} where rank {receiver} expects {expected.buffer}")
        sends.remove(sent)
        receives.remove(expected)
