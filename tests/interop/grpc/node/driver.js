// Apache's Node.js SDK behind the commands that sdks.py describes.
const readline = require("node:readline");
const { ConsumeResult, Producer, PushConsumer, SimpleConsumer } = require("rocketmq-client-nodejs");

const COMMIT = 1;
const received = new Map();
const pushed = [];
let configuration, producer, consumer;

const started = async (client) => (await client.startup(), client);
const subscribed = ({ group, topic, tags }) => ({
  ...configuration, consumerGroup: group, subscriptions: new Map([[topic, tags]]),
});

function describe(view) {
  received.set(view.messageId, view);
  const body = view.corrupted ? "corrupted" : view.body;
  const { messageId, tag, keys, messageGroup, properties, deliveryAttempt } = view;
  return [messageId, body, tag, keys, messageGroup, properties.get("colour"), deliveryAttempt].join("|");
}

const commands = {
  configure({ endpoints, tls, user, secret }) {
    configuration = { endpoints, namespace: "", requestTimeout: 20000 };
    if (tls) configuration.sslEnabled = tls === "true";
    if (user) configuration.sessionCredentials = { accessKey: user, accessSecret: secret };
  },
  async producer({ topic }) {
    producer = await started(new Producer({ ...configuration, topic, checker: { check: async () => COMMIT } }));
  },
  async send({ topic, body, tag, key, colour, group, due, verdict }) {
    const message = { topic, body: Buffer.from(body), tag, messageGroup: group };
    if (key) message.keys = [key];
    if (colour) message.properties = new Map([["colour", colour]]);
    if (due) message.deliveryTimestamp = new Date(1000 * due);
    const transaction = verdict && producer.beginTransaction();
    const receipt = await producer.send(message, transaction);
    if (verdict && verdict !== "none") await transaction[verdict]();
    return `${receipt.messageId}|${receipt.recallHandle ?? ""}`;
  },
  recall: async ({ topic, handle }) => (await producer.recallMessage(topic, handle)).messageId,
  async simple(fields) {
    consumer = await started(new SimpleConsumer({ ...subscribed(fields), awaitDuration: 1000 }));
  },
  receive: async ({ seconds }) => (await consumer.receive(32, 1000 * seconds)).map(describe).join("\n"),
  ack: ({ id }) => consumer.ack(received.get(id)),
  hide: ({ id, seconds }) => consumer.changeInvisibleDuration(received.get(id), 1000 * seconds),
  async push(fields) {
    function consume(view) {
      pushed.push(describe(view));
      return view.body.toString().startsWith("bad") ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    }
    await started(new PushConsumer({ ...subscribed(fields), messageListener: { consume } }));
  },
  pushed: () => pushed.splice(0).join("\n"),
};

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [command, ...pairs] = line.split(" ");
    try {
      console.log((await commands[command](Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/))))) ?? "");
    } catch (error) {
      console.log("ERROR", error.message);
    }
    console.log("END OF COMMAND");
  }
  process.exit();
})();
