"""A protocol to type by hand. Commands other than ACK get an OK or an ERR. Deliveries are `MSG TAG BODY`."""

from twisted.cred.credentials import UsernamePassword

from qmesh.net import DelimiterBasedFrameDecoder, TooLongFrameError
from qmesh.plugin import Consumer, NeutralMessage, Outcome, SessionHandler, UnconvertibleError

USAGE = "send LOGIN user password, PUB exchange key body, one SUB queue, or ACK tag"


def make_service(context):
    def initialize(channel):
        channel.pipeline.add_last(DelimiterBasedFrameDecoder(context.options.lines_bytes_max))
        channel.pipeline.add_last(LineHandler(context.broker), loop=context.loop)

    context.listen(initialize)


class LineHandler(SessionHandler):
    protocol = "Lines"
    input_errors = (TooLongFrameError, UnicodeDecodeError)
    consumer = None

    async def message_received(self, line):
        match line.split(b" ", 3):
            case [b"LOGIN", user, *password]:
                await self.log_in(UsernamePassword(user, b" ".join(password)))
            case [b"PUB", exchange, key, body]:
                message = NeutralMessage(body=body, exchange=exchange.decode(), routing_key=key.decode())
                if await self.session.send(message) is not Outcome.ROUTED:
                    return self.send_error("no queue took the message")
            case [b"SUB", queue] if self.consumer is None:
                self.consumer = LineConsumer(self.ctx.channel, prefetch=10)
                self.session.consume(queue.decode(), self.consumer)
            case [b"ACK", tag] if tag.isdigit() and len(tag) < 20 and self.consumer:
                return self.consumer.ack(int(tag))
            case _:
                return self.send_error(USAGE)
        self.ctx.write(b"OK\n")

    def send_error(self, reason):
        self.ctx.write(f"ERR {reason}\n".encode())

    def stores_messages(self, line):
        return line.startswith(b"PUB ")

    def may_overtake(self, line):
        return line.startswith(b"ACK ")


class LineConsumer(Consumer):
    def send(self, delivery_tag, message, redelivered):
        if b"\n" in message.body:
            raise UnconvertibleError("a line can't carry a line break")
        self.write_message(b"MSG %d " % delivery_tag, message, b"\n")

    def stopped(self, error):
        self.link.write_and_flush(f"ERR {error}\n".encode())
