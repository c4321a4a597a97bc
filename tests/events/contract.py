"""What every back end promises. A test case mixes these in, and sets `self.url` in its `setUp`."""

import asyncio
import collections
import dataclasses
import enum
import random
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import attrs
from zope.interface.verify import verifyObject

from qmesh.events import DrainTimeout, Event, EventBus, Reject, Retry, UndecodableEvent, current_event
from qmesh.events.codec import EVENT_BYTES_MAX
from qmesh.events.envelopes import Envelope
from qmesh.events.interfaces import IBackend, IBackendConsumer, IOrderedConsumer
from tests.events.workers import Journal, WorkerProcess
from tests.support.processes import PATIENCE, wait_until

STEP_TYPES = "created", "paid", "shipped"


class Kind(enum.Enum):
    SHARE = "share"


@attrs.frozen
class Paid:
    order: uuid.UUID
    at: datetime


@dataclasses.dataclass
class Shipped:
    parcels: list[int]


class BusCase:
    """Each test has a bus name of its own, so one server can serve them all."""

    name = None

    def make_bus(self, **settings):
        self.name = self.name or f"t{uuid.uuid4().hex[:12]}"
        bus = EventBus(self.url, self.name, **{"backoff": 0.01} | settings)
        self.addCleanup(bus.close)
        return bus

    def record(self, bus, *types, name="record", **settings):
        """Add a handler, and return the list of the actors that it has seen."""
        actors = []
        bus.handler(*types, name=name, **settings)(lambda event: actors.append(event.actor))
        return actors

    def publish(self, bus, event_type, actors):
        for stored in [bus.publish_async(Event(event_type, actor)) for actor in actors]:
            stored.result()

    def make_gate(self):
        gate = threading.Event()
        self.addCleanup(gate.set)
        return gate


class DeliveryContract(BusCase):
    def test_back_end_provides_the_interfaces(self):
        backend = self.make_bus()._connect()
        verifyObject(IBackend, backend)
        consumer = backend.subscribe("handler", ["like"], 1)
        self.addCleanup(consumer.close)
        verifyObject(IBackendConsumer, consumer)

    def test_events_published_before_any_worker_reach_each_handler_of_their_type(self):
        publisher, worker = self.make_bus(), self.make_bus()
        self.publish(publisher, "like", range(50))
        self.publish(publisher, "comment", range(50, 60))
        self.publish(publisher, "ignored", [99])
        likes = self.record(worker, "like", name="likes")
        both = self.record(worker, "like", "comment", name="both")
        worker.drain(PATIENCE)
        self.assertEqual(sorted(likes), list(range(50)))
        self.assertEqual(sorted(both), list(range(60)))

    def test_events_come_back_as_they_were_published(self):
        bus, seen = self.make_bus(), []
        events = [
            Event("gefällt", actor=1, owner="Zoë", data={"post": [7, None, 1.5], "text": "\x01\x02\n"}),
            Event(Kind.SHARE),
            Paid(uuid.uuid4(), datetime.now(UTC)),
            Shipped([1, 2]),
        ]
        bus.handler("gefällt", Kind.SHARE, Paid, Shipped, name="all")(seen.append)
        for event in events:
            bus.publish(event)
        bus.drain(PATIENCE)
        self.assertCountEqual(seen, events)

    def test_publish_gives_the_id_and_carries_key_and_headers(self):
        bus, seen = self.make_bus(), {}
        bus.handler("like", Shipped, name="all")(lambda _: seen.setdefault(current_event().id, current_event()))
        first = bus.publish(Event("like", headers={"a": "1", "b": "2"}), headers={"b": "Zoë\x01"})
        second = bus.publish_async(Shipped([1]), key=7, delay=0.01).result()
        bus.drain(PATIENCE)
        self.assertEqual(
            {id: (event.key, event.headers) for id, event in seen.items()},
            {first: (None, {"a": "1", "b": "Zoë\x01"}), second: ("7", {})},
        )

    def test_buses_with_other_names_share_nothing(self):
        ours = self.make_bus()
        self.name = None
        theirs = self.make_bus()
        seen = self.record(ours, "like")
        self.publish(theirs, "like", [1])
        self.publish(ours, "like", [2])
        ours.drain(PATIENCE)
        self.assertEqual(seen, [2])

    def test_progress_outlives_the_worker(self):
        for actors in range(20), range(20, 30):
            bus = self.make_bus()
            seen = self.record(bus, "like")
            self.publish(bus, "like", actors)
            bus.drain(PATIENCE)
            self.assertEqual(sorted(seen), list(actors))

    def test_delayed_event_is_never_early_and_holds_up_nothing(self):
        bus, handled_at = self.make_bus(), {}
        bus.handler("like", name="clock")(lambda event: handled_at.setdefault(event.actor, time.time()))
        bus.start()
        bus.publish(Event("like", "far"), delay=timedelta(days=2))
        due = time.time() + 0.4
        bus.publish(Event("like", "near"), delay=0.4)
        bus.publish(Event("like", "now"))
        wait_until(lambda: len(handled_at) >= 2, "two events")
        self.assertEqual(handled_at.keys(), {"near", "now"})
        self.assertGreaterEqual(handled_at["near"], due)
        with self.assertRaisesRegex(DrainTimeout, r"clock \(like\)"):
            bus.drain(0.2)

    def test_async_handler_can_use_asyncio_and_publish(self):
        bus = self.make_bus()
        seen = self.record(bus, "second")

        @bus.handler("first")
        async def relay(event):
            await asyncio.wait_for(asyncio.sleep(0.01), PATIENCE)
            await bus.publish_async(Event("second", current_event().actor))

        self.publish(bus, "first", range(20))
        bus.drain(PATIENCE)
        self.assertEqual(sorted(seen), list(range(20)))

    def test_drain_waits_for_chains_delays_and_retries_in_another_worker(self):
        worker, watcher, steps = self.make_bus(backoff=0.2), self.make_bus(), []
        self.record(watcher, "even", "odd", name="chain")

        @worker.handler("even", "odd", name="chain")
        def chain(event):
            steps.append(event.actor)
            if steps == [0, 1, 2]:
                raise ValueError("once")
            if event.actor < 5:
                following = Event("even" if event.type == "odd" else "odd", event.actor + 1)
                worker.publish(following, delay=0.2 if event.actor == 3 else 0)

        worker.start()
        watcher.publish(Event("even", 0))
        watcher.drain(PATIENCE, run_handlers=False)
        self.assertEqual(steps, [0, 1, 2, 2, 3, 4, 5])

    def test_slow_handler_holds_up_no_other(self):
        bus, gate = self.make_bus(), self.make_gate()
        bus.handler("like", name="slow")(lambda event: gate.wait())
        quick = self.record(bus, "like")
        bus.start()
        self.publish(bus, "like", range(1500))  # More than a handler prefetches.
        wait_until(lambda: len(quick) == 1500, "the quick handler")
        gate.set()
        bus.drain(PATIENCE)
        self.assertEqual(sorted(quick), list(range(1500)))


class FailureContract(BusCase):
    def test_retries_back_off_and_repeat_no_other_handler(self):
        bus, attempts = self.make_bus(), []
        steady = self.record(bus, "like")

        @bus.handler("like", backoff=0.1)
        def flaky(event):
            attempts.append(time.time())
            if len(attempts) < 3:
                raise ConnectionError("not yet")

        bus.publish(Event("like", 1))
        bus.drain(PATIENCE)
        first, second, third = attempts
        self.assertGreaterEqual(second - first, 0.1)
        self.assertGreaterEqual(third - second, 0.2)
        self.assertEqual(steady, [1])
        self.assertEqual(bus.dead_letters(), [])

    def test_reject_and_retry_decide_and_their_reasons_are_kept(self):
        bus, attempts = self.make_bus(retries=1, backoff=3000), collections.defaultdict(list)

        @bus.handler("like")
        def decide(event):
            attempts[event.actor].append(time.time())
            raise Retry(0.1, "still busy") if event.actor else Reject("no such\npost")

        self.publish(bus, "like", [0, 1])
        with self.assertLogs("qmesh.events") as logs:
            bus.drain(PATIENCE)
        letters = {letter.event.actor: (letter.attempts, letter.reason) for letter in bus.dead_letters()}
        self.assertEqual(letters, {0: (1, "Reject: no such\npost"), 1: (2, "Retry: still busy")})
        self.assertGreaterEqual(attempts[1][1] - attempts[1][0], 0.1)
        self.assertIn("next in 0.1 s: Retry('still busy')", "".join(logs.output))

    def test_event_awaiting_a_retry_holds_up_no_later_one(self):
        bus, seen = self.make_bus(), []

        @bus.handler("like", backoff=3000, concurrency=1)
        def picky(event):
            seen.append(1 / event.actor)

        bus.start()
        self.publish(bus, "like", range(20))
        wait_until(lambda: len(seen) == 19, "the other events")

    def test_dead_letter_keeps_its_error_and_is_replayed_to_its_handler_alone(self):
        bus, attempts, event = self.make_bus(), [], Event("like", 1, data={"post": 7})
        steady = self.record(bus, "like")

        @bus.handler("like", name="mail", retries=1)
        def mail(event):
            attempts.append(event)
            if len(attempts) <= 3:
                raise ConnectionError("the mail server\x01 is\x02 down")

        bus.start()
        bus.publish(event)
        bus.drain(PATIENCE)
        [letter] = self.make_bus().dead_letters()
        self.assertEqual((letter.handler, letter.type, letter.attempts, letter.event), ("mail", "like", 2, event))
        self.assertRegex(letter.error, r"(?s)^Traceback.* in mail\n.*ConnectionError: the mail server\x01 is\x02 down$")
        self.assertLess(abs(letter.time - event.time), timedelta(hours=1))

        bus.replay(letter)
        bus.drain(PATIENCE)
        self.assertEqual((attempts, steady, bus.dead_letters()), ([event] * 4, [1], []))

    def test_dead_letters_are_listed_by_handler_and_removed_one_by_one(self):
        bus = self.make_bus(retries=0)
        for name in "one", "two":
            bus.handler("like", name=name)(lambda event: 1 / 0)
        self.publish(bus, "like", range(70))
        bus.drain(PATIENCE)
        letters = bus.dead_letters("one")
        self.assertEqual(sorted(letter.event.actor for letter in letters), list(range(70)))
        self.assertEqual(len(bus.dead_letters(limit=101)), 101)

        bus.discard(letters[1::2])
        bus.discard(letters[1])
        self.assertCountEqual(bus.dead_letters("one"), letters[::2])
        self.assertEqual(len(bus.dead_letters("two")), 70)
        bus.discard(bus.dead_letters())
        self.assertEqual(bus.dead_letters(), [])

    def test_undecodable_events_are_dead_lettered_at_once(self):
        bus = self.make_bus(backoff=3000)
        seen = self.record(bus, "like", Shipped)
        bus._connect().store(Envelope("like", b"\x80\x04 not JSON"), 0).result()
        bus.publish(Event("Shipped", data={"parcels": "none"}))
        bus.publish(Event("like", 1))
        bus.drain(PATIENCE)
        misfit, garbage = sorted(bus.dead_letters(), key=lambda letter: letter.type)
        self.assertEqual(seen, [1])
        self.assertIn("$.parcels", misfit.error)
        self.assertEqual((garbage.body, garbage.attempts), (b"\x80\x04 not JSON", 1))
        self.assertRaises(UndecodableEvent, lambda: garbage.event)

    def test_largest_event_with_longest_names_and_a_huge_error_is_dead_lettered(self):
        self.name = uuid.uuid4().hex * 2
        bus = self.make_bus(retries=1)
        event = Event("é" * 200, data=random.Random(0).randbytes(EVENT_BYTES_MAX // 2 - 300).hex())

        @bus.handler(event.type, name="h" * 200)
        def fail(event):
            raise ValueError("\x01" * 100_000 + "\udc80")

        bus.publish(event)
        bus.drain(PATIENCE)
        [letter] = bus.dead_letters()
        self.assertEqual((letter.event, letter.attempts), (event, 2))
        self.assertIn("ValueError: \x01", letter.error)


class DeployContract(BusCase):
    def test_workers_share_the_load(self):
        first, second = self.make_bus(), self.make_bus()
        shares = [self.record(bus, "like") for bus in (first, second)]
        first.start()
        second.start()
        actors = iter(range(100_000))

        def is_split():
            batch = [next(actors) for _ in range(16)]
            self.publish(first, "like", batch)
            first.drain(PATIENCE)
            parts = [[actor for actor in share if actor in batch] for share in shares]
            return all(parts) and sorted(parts[0] + parts[1]) == batch

        wait_until(is_split, "a batch that is split between the workers, with no event repeated")

    def test_rolling_deploy_that_adds_a_handler_and_changes_types_loses_nothing(self):
        old, new = self.make_bus(), self.make_bus()
        by_old = self.record(old, "like", "poke", name="notify")
        by_new = self.record(new, "like", "comment", name="notify")
        audited = self.record(new, "like", name="audit")
        types = "like", "comment", "poke"

        def publish_round(number):
            for event_type in types:
                self.publish(old, event_type, [f"{event_type} {number} {index}" for index in range(20)])

        def actors(event_type, rounds):
            return {f"{event_type} {number} {index}" for number in range(rounds) for index in range(20)}

        old.start()
        publish_round(0)
        old.drain(PATIENCE)
        new.start()
        publish_round(1)
        old.drain(PATIENCE)
        old.stop()
        publish_round(2)
        new.drain(PATIENCE)
        self.assertEqual({*by_old, *by_new}, actors("like", 3) | actors("comment", 3) | actors("poke", 2))
        self.assertEqual(set(audited), actors("like", 3))

    def test_retired_handler_has_no_progress_left(self):
        for _ in range(2):
            bus = self.make_bus()
            seen = self.record(bus, "like")
            self.publish(bus, "like", [1])
            bus.drain(PATIENCE)
            self.make_bus().retire("record", "like")
        self.assertEqual(seen, [1, 1])

    def test_stopping_finishes_running_events_and_hands_on_the_rest(self):
        first, second, gate, by_first = self.make_bus(), self.make_bus(), self.make_gate(), []

        @first.handler("like", name="record", concurrency=2)
        def slow(event):
            by_first.append(event.actor)
            gate.wait()
            time.sleep(0.02)

        by_second = self.record(second, "like")
        self.publish(first, "like", range(30))
        first.start()
        wait_until(lambda: len(by_first) == 2, "two running events")
        gate.set()
        first.stop()
        second.drain(PATIENCE)
        self.assertEqual(sorted(by_first + by_second), list(range(30)))

    def test_event_that_outlasts_the_grace_period_runs_again(self):
        first, second, gate, started = self.make_bus(grace=0.05), self.make_bus(), self.make_gate(), []
        first.handler("like", name="record")(lambda event: (started.append(event), gate.wait()))
        seen = self.record(second, "like")
        first.start()
        first.publish(Event("like", 1))
        wait_until(lambda: started, "the handler")
        first.stop()
        second.drain(PATIENCE)
        self.assertEqual(seen, [1])

    def test_random_stops_under_load_lose_nothing(self):
        chance, done, attempts = random.Random(7), set(), collections.Counter()

        def work(event):
            attempts[event.actor] += 1
            time.sleep(0.002)
            if event.actor % 10 == 0 or (event.actor % 10 == 1 and attempts[event.actor] == 1):
                raise ValueError("as planned")
            done.add(event.actor)

        publisher, *workers = [self.make_bus(retries=1) for _ in range(3)]
        for bus in workers:
            bus.handler("job", name="work")(work)
            bus.start()
        for first in range(0, 320, 40):
            self.publish(publisher, "job", range(first, first + 40))
            time.sleep(chance.uniform(0, 0.02))
            bus = chance.choice(workers)
            bus.grace = chance.choice([0, PATIENCE])
            bus.stop()
            bus.start()
        workers[0].drain(PATIENCE)
        self.assertEqual({letter.event.actor for letter in publisher.dead_letters()}, set(range(0, 320, 10)))
        self.assertEqual(done, {actor for actor in range(320) if actor % 10})


class OrderContract(BusCase):
    def publish_steps(self, bus, keys, steps):
        """Each step has another type than the one before."""
        events = [Event(STEP_TYPES[step % 3], step, key=key) for step in steps for key in keys]
        for stored in [bus.publish_async(event) for event in events]:
            stored.result()

    def test_a_keys_events_are_handled_in_order_across_types_and_retries(self):
        bus, chance, done, failed = self.make_bus(), random.Random(3), collections.defaultdict(list), set()
        self.publish_steps(bus, range(8), range(20))
        self.publish_steps(bus, ["long"], range(700))  # More than one read gets.

        @bus.handler(*STEP_TYPES, ordered=True)
        def step(event):
            time.sleep(chance.uniform(0, 0.0005))
            if event.actor in (0, 7, 8) and event.id not in failed:
                failed.add(event.id)
                raise ConnectionError("once")
            done[event.key].append(event.actor)

        bus.start()
        verifyObject(IOrderedConsumer, bus._worker._runners[0]._order.consumer)
        self.publish_steps(bus, range(8), range(20, 40))
        bus.drain(PATIENCE)
        self.assertEqual(done, {str(key): list(range(40)) for key in range(8)} | {"long": list(range(700))})

    def test_a_retry_holds_up_its_own_key_alone_and_passes_to_the_next_worker(self):
        first, second, done = self.make_bus(backoff=3000), self.make_bus(), []

        @first.handler(*STEP_TYPES, name="record", ordered=True, concurrency=1)
        async def picky(event):
            if (event.key, event.actor) == ("0", 1):
                raise Retry
            done.append((event.key, event.actor))

        first.start()
        self.publish_steps(first, range(9), range(3))
        first.publish(Event("created", "no key"))
        wait_until(lambda: len(done) == 26, "the other keys")
        first.stop()
        self.assertEqual([actor for key, actor in done if key == "0"], [0])
        second.handler(*STEP_TYPES, name="record", ordered=True)(lambda event: done.append((event.key, event.actor)))
        second.drain(PATIENCE)
        self.assertEqual([actor for key, actor in done if key == "0"], [0, 1, 2])

    def test_a_dead_letter_frees_its_key_and_can_be_replayed(self):
        bus, attempts = self.make_bus(retries=2), []

        @bus.handler(*STEP_TYPES, ordered=True)
        def step(event):
            attempts.append(event.actor)
            if event.actor == 0 and len(attempts) <= 3:
                raise ValueError("not now")

        self.publish_steps(bus, ["k"], range(2))
        bus.drain(PATIENCE)
        [letter] = bus.dead_letters()
        bus.replay(letter)
        bus.drain(PATIENCE)
        self.assertEqual((attempts, letter.attempts), ([0, 0, 0, 1, 0], 3))

    def test_workers_that_come_and_go_never_share_a_key_or_skip_ahead(self):
        workers, running, faults, latest = [self.make_bus(), self.make_bus()], set(), [], {}
        publisher = self.make_bus()

        def step(event):
            if event.key in running or event.actor > latest.get(event.key, -1) + 1:
                faults.append(event)
            running.add(event.key)
            time.sleep(0.002)
            latest[event.key] = event.actor
            running.discard(event.key)

        for bus in workers:
            bus.handler(*STEP_TYPES, name="step", ordered=True)(step)
            bus.start()
        for round_number in range(4):
            self.publish_steps(publisher, range(8), range(30 * round_number, 30 * round_number + 30))
            wait_until(lambda: max(latest.values(), default=0) > 30 * round_number, "some progress")  # noqa: B023
            workers[round_number % 2].stop()
            workers[round_number % 2].start()
        workers[0].drain(PATIENCE)
        self.assertEqual((faults, latest), ([], {str(key): 119 for key in range(8)}))

    def test_turning_order_on_repeats_nothing_and_a_new_type_misses_nothing(self):
        seen = []
        for steps, types, ordered in (range(3), 1, False), (range(3, 6), 1, True), (range(6, 9), 3, True):
            bus = self.make_bus()
            seen.append(self.record(bus, *STEP_TYPES[:types], ordered=ordered))
            self.publish_steps(bus, ["k"], steps)
            bus.drain(PATIENCE)
        self.assertEqual(seen, [[0], [3], [1, 2, 4, 5, 6, 7, 8]])


class InProcessContract(DeliveryContract, FailureContract, OrderContract, DeployContract):
    pass


class ProcessContract(BusCase):
    """Workers under `twistd`. One process at a time has the bus open, which is all that `vm://` allows."""

    def leave_jobs(self, data_by_actor):
        bus = self.make_bus()
        for stored in [bus.publish_async(Event("job", actor, data=data)) for actor, data in data_by_actor.items()]:
            stored.result()
        bus.close()
        self.journal = Journal(self.make_folder())
        self.worker = WorkerProcess(self.url, self.name, self.journal)
        self.addCleanup(self.worker.close)

    def jobs_left(self):
        self.bus = self.make_bus()
        actors = self.record(self.bus, "job", name="work")
        self.bus.drain(PATIENCE)
        return actors

    def test_event_of_a_worker_killed_mid_handler_runs_again(self):
        self.leave_jobs({1: {"gated": True}})
        self.worker.start()
        self.worker.wait_for(lambda: self.journal.numbers("started"), "the handler to start")
        self.worker.kill()
        self.assertEqual(self.journal.numbers("done"), [])
        self.assertEqual(self.jobs_left(), [1])

    def test_event_that_kills_its_worker_is_dead_lettered_and_no_other(self):
        self.leave_jobs({actor: {"crashes": True} if actor == 3 else {"seconds": 0.1} for actor in range(6)})
        self.assertIn(self.worker.drain_with_restarts(), range(4, 7))
        self.assertEqual(set(self.journal.numbers("done")), {0, 1, 2, 4, 5})
        self.assertEqual(self.jobs_left(), [])
        self.assertEqual({letter.event.actor for letter in self.bus.dead_letters()}, {3})
        self.assertIn("died 3 times", self.bus.dead_letters()[0].error)

    def test_sigterm_lets_running_handlers_finish(self):
        self.leave_jobs({actor: {"gated": True, "seconds": 0.2} for actor in range(40)})
        self.worker.start()
        self.worker.wait_for(lambda: len(self.journal.numbers("started")) == 8, "eight handlers to start")
        self.worker.ask_to_stop()
        self.worker.wait_for_log("Waiting up to 30 s")
        self.journal.open_gate()
        self.worker.wait()
        done = self.journal.numbers("done")
        self.assertCountEqual(done, self.journal.numbers("started"))
        self.assertEqual(sorted(done + self.jobs_left()), list(range(40)))

    def test_workers_stopped_and_killed_at_random_lose_nothing(self):
        chance = random.Random(11)
        self.leave_jobs({actor: {"seconds": 0.01, "fails": actor % 10 == 0} for actor in range(600)})
        for end in self.worker.kill, self.worker.stop:
            self.worker.start()
            enough = min(len(self.journal.numbers("done")) + chance.randrange(1, 200), 540)
            self.worker.wait_for(lambda enough=enough: len(self.journal.numbers("done")) >= enough, "some progress")
            end()
        waiting = self.jobs_left()
        dead = [letter.event.actor for letter in self.bus.dead_letters()]
        self.assertEqual({*self.journal.numbers("done"), *waiting, *dead}, set(range(600)))
