// Usage: node work.js WEBSOCKET_URL. Prints what stompjs saw.
const { Client } = require("@stomp/stompjs");
const WebSocket = require("ws");

function connect(options = {}) {
  return new Promise((resolve) => {
    const client = new Client({
      webSocketFactory: () => new WebSocket(process.argv[2], ["v12.stomp", "v11.stomp", "v10.stomp"]),
      connectHeaders: { login: "guest", passcode: "guest" },
      reconnectDelay: 0,
      onConnect: () => resolve(client),
      ...options,
    });
    client.activate();
  });
}

let receipts = 0;
function withReceipt(client, send) {
  const receipt = `r${receipts++}`;
  return new Promise((resolve) => {
    client.watchForReceipt(receipt, resolve);
    send({ receipt });
  });
}

function take(client, destination, count, headers = {}) {
  return new Promise((resolve) => {
    const got = [];
    client.subscribe(destination, (message) => got.push(message) === count && resolve(got), headers);
  });
}

async function main() {
  const client = await connect();
  console.log("connected:", client.connectedVersion, client.webSocket.protocol);

  for (let n = 0; n < 1000; n++) client.publish({ destination: "/queue/js.many", body: `${n}` });
  const many = await take(client, "/queue/js.many", 1000);
  console.log("in order:", many.filter((message, n) => message.body === `${n}`).length);

  const topic = take(client, "/topic/js.*", 1);
  client.publish({ destination: "/topic/js.news", body: "grüße ☃", headers: { note: "a:b\nc" } });
  const [news] = await topic;
  console.log("topic:", news.headers.destination, news.body, JSON.stringify(news.headers.note));

  const splitting = await connect({ splitLargeFrames: true });
  splitting.publish({ destination: "/queue/js.large", body: "é".repeat(400000) });
  console.log("large:", (await take(client, "/queue/js.large", 1))[0].body === "é".repeat(400000));
  await splitting.deactivate();

  const transaction = client.begin();
  client.publish({ destination: "/queue/js.work", body: "job", headers: { transaction: transaction.id } });
  transaction.commit();
  await new Promise((resolve) =>
    client.subscribe(
      "/queue/js.work",
      (message) => {
        console.log("work:", message.body, message.headers.redelivered);
        if (message.headers.redelivered === "false") message.nack();
        else resolve(withReceipt(client, (headers) => message.ack(headers)));
      },
      { ack: "client-individual" },
    ),
  );

  client.subscribe("/queue/js.rpc", (ask) => client.publish({ destination: ask.headers["reply-to"], body: "pong" }));
  const reply = new Promise((resolve) => (client.onUnhandledMessage = resolve));
  client.publish({ destination: "/queue/js.rpc", headers: { "reply-to": "/temp-queue/answers" } });
  console.log("reply:", (await reply).body, (await reply).headers.subscription);

  // On a connection of its own, since a busy broker may miss so short a heartbeat.
  const silent = await connect({ heartbeatIncoming: 1000, heartbeatOutgoing: 1000 });
  await new Promise((resolve) => setTimeout(resolve, 3500));
  console.log("alive after silence:", silent.connected);
  await silent.deactivate({ force: true });

  const error = new Promise((resolve) => (client.onStompError = resolve));
  client.publish({ destination: "/js.missing/key" });
  console.log("refused:", (await error).body.includes("js.missing"));
  await client.deactivate({ force: true });
}

main();
