// amqplib at work: prints one line for each thing it saw.
const { once } = require("node:events");
const amqp = require("amqplib");

const next = (channel, queue, options) =>
  new Promise((resolve, reject) => channel.consume(queue, resolve, options).catch(reject));

async function workQueue(channel) {
  await channel.assertQueue("node.work", { durable: true });
  for (let n = 0; n < 1000; n++) channel.sendToQueue("node.work", Buffer.from(`${n}`), { persistent: true });
  await channel.waitForConfirms();
  await channel.prefetch(50);
  let inOrder = 0;
  await new Promise((resolve) =>
    channel.consume("node.work", (message) => {
      channel.ack(message);
      if (Number(message.content) === inOrder) inOrder++;
      if (Number(message.content) === 999) resolve();
    }),
  );
  console.log("in order:", inOrder);
}

async function returned(channel) {
  channel.publish("amq.direct", "nowhere", Buffer.from("lost"), { mandatory: true });
  const [message] = await once(channel, "return");
  console.log("returned:", message.fields.replyCode, `${message.content}`);
}

async function expired(channel) {
  await channel.assertQueue("node.dead");
  await channel.assertQueue("node.brief", { messageTtl: 20, deadLetterExchange: "", deadLetterRoutingKey: "node.dead" });
  channel.sendToQueue("node.brief", Buffer.from("stale"));
  const [death] = (await next(channel, "node.dead", { noAck: true })).properties.headers["x-death"];
  console.log("dead letter:", death.reason, death.queue, death.count);
}

async function headers(channel) {
  const { queue } = await channel.assertQueue("", { exclusive: true });
  await channel.bindQueue(queue, "amq.headers", "", { "x-match": "all", kind: "pdf", pages: 300 });
  for (const pages of [3, 300]) {
    const headers = { kind: "pdf", pages, nested: { list: [1.5, true, null] } };
    channel.publish("amq.headers", "", Buffer.alloc(pages * 1000), { headers });
  }
  const message = await next(channel, queue, { noAck: true });
  console.log("by headers:", message.content.length, JSON.stringify(message.properties.headers.nested));
}

async function cancelled(channel) {
  await channel.assertQueue("node.doomed");
  const delivery = next(channel, "node.doomed");
  await channel.deleteQueue("node.doomed");
  console.log("cancelled:", (await delivery) === null);
}

async function refused(channel) {
  channel.on("error", () => {});
  await channel.assertQueue("node.work", { durable: false }).catch((error) => console.log("refused:", error.code));
}

async function main() {
  const connection = await amqp.connect(process.argv[2]);
  for (const scenario of [workQueue, returned, expired, headers, cancelled, refused]) {
    await scenario(await connection.createConfirmChannel());
  }
  await connection.close();
}

main();
