from twisted.cred.credentials import Anonymous, UsernamePassword

from qmesh.broker import (
    AccessRefusedError,
    BlockedError,
    Consumer,
    ExchangeDefinition,
    ImpersonationError,
    NeutralMessage,
    NotFoundError,
    Permission,
    PreconditionFailedError,
    ResourceLockedError,
    Session,
    SessionHandler,
    UnconvertibleError,
)
from qmesh.broker.session.handler import LOGIN_SECONDS
from qmesh.net import EmbeddedChannel
from tests.broker.harness import CoreTestCase, message, numbered
from tests.broker.test_users import EVERYTHING, HERE, cheap


class Recorder(Consumer):
    def __init__(self, link, **options):
        super().__init__(link, "c", **options)
        self.bodies, self.errors = [], []

    def send(self, delivery_tag, message, redelivered):
        if message.body == b"unfit":
            raise UnconvertibleError("it is unfit")
        self.bodies.append(message.body)

    def stopped(self, error):
        self.errors.append(type(error))


class SessionTestCase(CoreTestCase):
    def setUp(self):
        super().setUp()
        self.ann = self.broker.users.put("ann", password_hash=cheap(b"one"))
        self.permit(EVERYTHING)
        self.link = EmbeddedChannel(loop=self.loop)
        self.session = Session(self.broker, self.ann)
        self.session.register("test", self.link, self.fail)
        self.queue = self.session.declare_queue("q")

    def permit(self, permission):
        self.broker.users.permit("ann", "/", permission)

    def start_consumer(self, **options):
        consumer = Recorder(self.link, **options)
        self.session.consume("q", consumer)
        self.pump()
        return consumer


class SessionTests(SessionTestCase):
    def test_every_operation_is_refused_without_its_right_whether_or_not_the_name_exists(self):
        session = self.session
        self.exchange("q")
        self.permit(Permission())
        for operation in [
            session.declare_queue,
            session.delete_queue,
            session.purge_queue,
            session.readable_queue,
            session.claim,
            session.delete_exchange,
            session.publishable_exchange,
            lambda name: session.declare_exchange(ExchangeDefinition(name=name)),
            lambda name: session.bind(name, name),
            lambda name: session.unbind(name, name),
            lambda name: session.publish(name, "k", message(b"m")),
            lambda name: session.transaction().publish(name, "k", message(b"m")),
            lambda name: session.consume(name, Recorder(self.link)),
            lambda name: session.browse(name, Recorder(self.link)),
        ]:
            for name in ("q", "missing"):
                self.assertRaises(AccessRefusedError, operation, name)

    def test_a_message_names_no_other_sender(self):
        self.session.encode(NeutralMessage(body=b"", user_id="ann"))
        self.assertRaises(ImpersonationError, self.session.encode, NeutralMessage(body=b"", user_id="bob"))

    def test_exclusive_and_claimed_queues_lock_others_out_until_the_close(self):
        other = Session(self.broker, self.broker.users.guest)
        temporary = self.session.declare_queue(exclusive=True).name
        self.session.claim("q")
        for name in (temporary, "q"):
            for operation in (other.declare_queue, other.delete_queue, other.purge_queue, other.claim):
                self.assertRaises(ResourceLockedError, operation, name)
            self.assertRaises(ResourceLockedError, other.bind, "amq.direct", name)
            self.assertRaises(ResourceLockedError, other.consume, name, Recorder(self.link))
        self.session.close()
        self.assertIs(other.queue("q"), self.queue)
        self.assertRaises(NotFoundError, other.queue, temporary)

    def test_a_commit_publishes_and_settles_and_a_rollback_does_neither(self):
        self.publish(b"old")
        consumer, transaction = self.start_consumer(prefetch=1), self.session.transaction()
        for end in (transaction.roll_back, transaction.commit):
            self.assertEqual((self.queue.waiting_count, consumer.unacked_count), (0, 1))
            transaction.publish("", "q", message(b"new"))
            transaction.on_commit(lambda: consumer.ack(1))
            end()
        self.pump()
        self.assertEqual(consumer.bodies, [b"old", b"new"])

    def test_a_commit_is_refused_whole(self):
        transaction = self.session.transaction()
        for exchange in ("", "amq.direct"):
            transaction.publish(exchange, "q", message(b"m"))
        self.broker.alarm.update("the disk is full", False)
        self.assertRaises(BlockedError, transaction.commit)
        self.broker.alarm.update(None, False)
        self.permit(Permission(write="default"))
        self.assertRaises(AccessRefusedError, transaction.commit)
        self.assertEqual(self.drain(), [])


class ConsumerTests(SessionTestCase):
    def test_prefetch_and_settlements(self):
        self.publish(*numbered(5))
        consumer = self.start_consumer(prefetch=3)
        self.assertEqual((consumer.bodies, consumer.unacked_count), (numbered(3), 3))
        consumer.ack(2, multiple=True)
        consumer.nack(3)
        self.pump()
        self.assertEqual(consumer.bodies[3:], [b"2", b"3", b"4"])
        consumer.nack(5, should_requeue=False)
        self.assertRaises(PreconditionFailedError, consumer.ack, 2)
        self.session.close()
        self.assertEqual(self.drain(), [b"2", b"4"])

    def test_auto_ack_passes_over_what_cannot_be_sent(self):
        self.publish(b"unfit", b"fit")
        self.assertEqual(self.start_consumer(auto_ack=True).bodies, [b"fit"])
        self.session.close()
        self.assertEqual(self.drain(), [b"unfit"])

    def test_a_cancelled_consumer_keeps_its_messages_until_the_close(self):
        self.publish(*numbered(2))
        consumer = self.start_consumer()
        consumer.cancel()
        consumer.ack(1)
        self.assertEqual(self.drain(), [])
        self.session.close()
        self.assertEqual(self.drain(), [b"1"])

    def test_losing_the_right_or_the_queue_stops_it(self):
        self.publish(b"m")
        first = self.start_consumer()
        self.permit(Permission(".*", ".*", ""))
        self.assertEqual((first.errors, self.drain()), ([AccessRefusedError], [b"m"]))
        self.permit(EVERYTHING)
        second = self.start_consumer()
        self.session.delete_queue("q")
        self.pump()
        self.assertEqual(second.errors, [NotFoundError])
        self.assertEqual([each.channels() for each in self.broker.connections], [{0: []}])


class Words(SessionHandler):
    protocol = "words"

    async def message_received(self, line):
        match line.split():
            case [b"login", *login]:
                await self.log_in(UsernamePassword(*login) if login else Anonymous())
            case [b"send", body]:
                await self.session.send(NeutralMessage(body=body, routing_key="q"))
            case [b"listen", name]:
                self.session.declare_queue(name.decode(), auto_delete=True)
                self.session.consume(name.decode(), Recorder(self.ctx.channel))
        self.ctx.write(b"ok")

    def send_error(self, reason):
        self.ctx.write(reason.encode())


class HandlerTests(SessionTestCase):
    def connect(self, *lines):
        channel = EmbeddedChannel(Words(self.broker), loop=self.loop, remote_address=HERE)
        channel.write_inbound(*lines)
        self.pump()
        return channel

    def assert_ended(self, channel, text):
        self.assertIn(text, channel.outbound[-1])
        self.assertFalse(channel.is_active)

    def test_messages_wait_behind_the_login_and_for_the_disk(self):
        self.broker.alarm.update("the disk is full", False)
        channel = self.connect(b"login ann one", b"send a", b"send b")
        self.assertEqual((list(channel.outbound), channel.auto_read), ([b"ok"], False))
        self.broker.alarm.update(None, False)
        self.pump()
        self.assertEqual((list(channel.outbound), channel.auto_read), ([b"ok"] * 3, True))
        self.assertEqual(self.drain(), [b"a", b"b"])

    def test_refusals_end_the_connection(self):
        self.assert_ended(self.connect(b"send a"), b"log in first")
        self.assert_ended(self.connect(b"login ann two", b"send a"), b"wrong user name or password")
        self.assertEqual(self.drain(), [])

    def test_only_a_login_lifts_the_time_limit(self):
        silent, welcome = self.connect(), self.connect(b"login")
        self.advance(LOGIN_SECONDS + 1)
        self.assert_ended(silent, b"must log in within")
        self.assertTrue(welcome.is_active)

    def test_an_eviction_deletes_an_auto_delete_queue_and_a_stop_keeps_it(self):
        self.broker.users.put("bob", password_hash=cheap(b"two"))
        self.broker.users.permit("bob", "/", EVERYTHING)
        evicted, stopped = self.connect(b"login bob two", b"listen a"), self.connect(b"login", b"listen b")
        self.broker.users.delete("bob")
        stopped.close()
        self.pump()
        self.assert_ended(evicted, b"may no longer log in")
        self.assert_ended(stopped, b"stopping")
        self.assertEqual((set(self.host.queues), len(self.broker.connections)), ({"q", "b"}, 1))
