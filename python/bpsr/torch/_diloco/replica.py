"""A replica's way through the exchanges, which all replicas make in one order."""

import collections
import dataclasses
import time
from collections.abc import Callable

from ... import elastic
from ..._elementwise import broadcast_async
from ..._membership import barrier
from ..._native import Error, Status
from .exchange import Exchange
from .fragments import cut
from .options import Options
from .peers import Entry, Peers
from .weights import Weights, checksum


@dataclasses.dataclass
class Progress:
    steps: int = 0
    finishes: int = 0
    clock: int = 0
    """Steps since the last finish."""
    applied: int = 0
    """Exchanges since then."""


def _starts_afresh(entry: Entry, senior: Entry) -> bool:
    """It has yet to train, or has missed the end of a finish."""
    return not entry.has_history or entry.position[0] != senior.position[0]


class Replica:
    def __init__(self, weights: Weights, options: Options, group: object) -> None:
        self.weights, self.options, self._group = weights, options, group
        self.fragments = cut(weights.trained, options.fragments)
        self.runs = [run for fragment in self.fragments for run in fragment.runs]
        self.progress = Progress()
        self.pending: collections.deque[Exchange] = collections.deque()
        self.waited_seconds = 0.0
        self.has_history = False
        """Its global weights come from training, and not from its own model."""
        self.is_late = False
        """It has joined a job that was training, and has yet to step."""
        self._is_made = self._is_running = self._is_agreed = self._is_elastic = False
        self._idle = 0
        """The exchanges in a row for which no replica was training."""
        self._peers: Peers | None = None
        self.rank = 0
        """In the last job that it had, which a checkpoint outlives."""
        self._surviving(lambda: None)
        self._is_made, self._is_elastic = True, self.peers.is_elastic

    @property
    def peers(self) -> Peers:
        if self._peers is None:
            self._peers = Peers(self._group)
            self.rank = self._peers.everyone.job.rank
        return self._peers

    # ---- Exchanges ----

    def _start(self, *, is_training: bool) -> None:
        self.weights.check_frozen()
        fragment = self.fragments[(self.progress.applied + len(self.pending)) % len(self.fragments)]
        exchange = Exchange(self.progress.clock + self.options.delay, fragment.has_news)
        exchange.start(fragment, self.peers, self.options.compression, is_training)
        fragment.has_news = False
        self.pending.append(exchange)

    def _apply(self) -> None:
        began = time.monotonic()
        result = self.pending[0].wait()
        self.waited_seconds += time.monotonic() - began
        fragment = self.fragments[self.progress.applied % len(self.fragments)]
        for run, change in zip(fragment.runs, result.changes, strict=False):
            run.step(change, self.options)
            run.mix(self.options.alpha)
        self.pending.popleft()
        self.progress.applied += 1
        self._idle = 0 if result.is_anyone_training else self._idle + 1
        if result.has_newcomers:
            raise Error("the job is regrouping, to admit more", Status.REGROUP)

    def _follow_schedule(self) -> None:
        progress, count = self.progress, len(self.fragments)
        self.peers.check()
        while True:
            upcoming = progress.applied + len(self.pending) + 1
            is_due = upcoming * self.options.every <= progress.clock * count
            is_full = is_due and len(self.pending) == count
            if self.pending and (self.pending[0].deadline <= progress.clock or is_full):
                self._apply()
            elif is_due:
                self._start(is_training=True)
            else:
                return

    def _drain(self) -> None:
        """Replicas may have stepped unequally often. After a whole round in which none was
        training, all have sent everything, and have made the same calls."""
        while (needed := len(self.fragments) - self._idle) > 0:
            while len(self.pending) < needed:
                self._start(is_training=False)
            self._apply()

    # ---- Agreeing ----

    def _take_back_pending(self) -> None:
        """What they carried is still in the local weights."""
        for number, exchange in enumerate(self.pending, self.progress.applied):
            self.fragments[number % len(self.fragments)].has_news |= exchange.had_news
        self.pending.clear()

    def _entry(self) -> Entry:
        progress, (size, first) = self.progress, self.weights.replica()
        terms = dataclasses.asdict(self.options)
        terms["checksum of the model's shapes, types and sharding"] = self.weights.signature()
        return Entry(
            is_new=not self._is_made,
            has_history=self.has_history,
            position=(progress.finishes, progress.applied, len(self.pending)),
            steps=progress.steps,
            clock=progress.clock,
            replica_size=size,
            replica_first=first,
            terms=terms,
            places=self.weights.places(),
            checksums=[checksum(run.outer) for run in self.runs],
        )

    def _are_in_step(self, roll: list[Entry]) -> bool:
        shards = {tuple(each.places.values()) for each in roll}
        states = {(*each.places.values(), *each.checksums) for each in roll}
        return len(states) == len(shards) and len({each.position for each in roll}) == 1

    def _catch_up(self, roll: list[Entry], starts_afresh: bool) -> None:
        own = self.progress
        own.finishes, own.applied, _ = roll[0].position
        steps, clock = max((e.steps, e.clock) for e in roll if e.position[0] == own.finishes)
        if not self.has_history:
            # The others' loops may have yet to act on their last step, as with a finish.
            redone = not self._is_made and clock > 0
            own.steps, own.clock = steps - redone, clock - redone
        elif starts_afresh:
            own.clock = 0
        elif own.clock * len(self.fragments) < own.applied * self.options.every:
            own.clock = clock

    def _agree(self) -> None:
        """Gives all replicas the global weights of the one that is furthest on."""
        peers = self.peers
        if not self.has_history:
            for run in self.runs:
                run.start_from_local()
        roll = peers.call_roll(entry := self._entry())
        senior = roll[0]
        copies = {
            at: broadcast_async(
                run.outer,
                peers.senior_of(run.split),
                name="global weights",
                group=peers.holding(run.split),
                timeout=peers.timeout,
            )
            for at, run in enumerate(self.runs)
            if len({each.checksums[at] for each in peers.entries_of(run.split)}) > 1
        }
        outers = {at: handle.wait() for at, handle in copies.items()}
        starts_afresh = _starts_afresh(entry, senior)
        if any(_starts_afresh(each, senior) for each in roll):
            peers.level(self.weights.rest(), averages=False, takes=starts_afresh)

        # Nothing fails from here, so no replica is left with half of the senior's state.
        if not self._are_in_step(roll):
            self._take_back_pending()
        for at, run in enumerate(self.runs):
            is_behind = at in outers and checksum(outers[at]) != checksum(run.outer)
            run.outer = outers.get(at, run.outer)
            if starts_afresh or is_behind:
                run.mix(0 if starts_afresh else self.options.alpha)
        self._catch_up(roll, starts_afresh)
        self.is_late |= not self._is_made and not senior.is_new
        self.has_history = self._is_running = self._is_made or self.is_late
        self._idle, self._is_agreed = 0, True

    def _surviving(self, work: Callable[[], None]) -> None:
        """In an elastic job, regroups and tries again as often as the members change."""
        while True:
            try:
                if not self._is_agreed:
                    self._agree()
                work()
                must_regroup = False
            except Error as error:
                if error.status == Status.LEFT and not elastic.is_retryable(error):
                    remedy = "every rank must call DiLoCo's finish() before it leaves"
                    raise Error(f"{error}; {remedy}", Status.LEFT) from error
                if not elastic.is_retryable(error):
                    raise
                must_regroup = True
            # A rank that regrouped alone would wait for one that waits for it in a backward pass.
            if self._is_made and self._is_elastic:
                must_regroup = self.weights.vote(must_regroup)
            if not must_regroup:
                return
            self._take_back_pending()
            self._is_agreed, self._peers = False, None
            elastic.regroup(self.progress.steps if self.has_history else None)

    # ---- What the program does ----

    def begin(self) -> None:
        """Before a step. A program may load weights or a state after it has made DiLoCo."""
        if self.is_late:
            self.is_late = False
            for run in self.runs:
                run.mix(0)
        elif not self._is_running:
            self._is_agreed = False
            self._surviving(lambda: None)

    def count_step(self) -> None:
        self.progress.steps += 1
        self.progress.clock += 1
        for fragment in self.fragments:
            fragment.has_news = True
        self._surviving(self._follow_schedule)

    def stop(self) -> None:
        """Ends the exchanges, for a state to be loaded. The next step agrees anew."""
        if self._is_running and self._is_elastic:
            raise Error(
                "in an elastic job, load DiLoCo's state only before the first step",
                Status.UNSUPPORTED,
            )
        if self._is_running:
            self._drain()
        self.pending.clear()
        self._is_running = False

    def finish(self) -> None:
        self.begin()
        progress, finishes = self.progress, self.progress.finishes + 1

        def work() -> None:
            if progress.finishes < finishes:
                self._drain()
                self.peers.level(self.weights.rest(), averages=True, takes=True)
                for run in self.runs:
                    run.mix(0)
                progress.finishes, progress.clock, progress.applied, self._idle = finishes, 0, 0, 0
                # A replica that left now might be the only one with the last exchange.
                barrier(name="finish", group=self.peers.everyone, timeout=self.peers.timeout)

        try:
            self._surviving(work)
        except Error as error:
            # Others have seen every replica finish, and have gone.
            if error.status != Status.LEFT or progress.finishes < finishes:
                raise
