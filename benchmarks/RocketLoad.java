import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;

/**
 * Load from Apache's Java client, one run for each line of input, so that the JVM stays warm:
 *
 * <pre>send|consume|both NAMESERVER TOPIC COUNT SIZE IN_FLIGHT async|sync</pre>
 *
 * A run ends when COUNT messages are acknowledged, consumed, or both. "async" keeps IN_FLIGHT sends open from one
 * thread, and "sync" sends from that many threads. A topic's consumer stays up between runs.
 */
public class RocketLoad {
    static final Map<String, DefaultMQProducer> producers = new HashMap<>();
    static final Map<String, Semaphore> consumed = new HashMap<>();

    public static void main(String[] none) {
        Scenario.serve(words -> run(words[0], words[1], words[2], Integer.parseInt(words[3]),
            Integer.parseInt(words[4]), Integer.parseInt(words[5]), words[6].equals("sync")));
    }

    static void run(String work, String nameServer, String topic, int count, int size, int inFlight, boolean sync)
        throws Exception {
        if (!work.equals("consume")) {
            byte[] body = new byte[size];
            new Random(1).nextBytes(body);
            if (sync) sendFromThreads(producer(nameServer), topic, body, count, inFlight);
            else sendAsync(producer(nameServer), topic, body, count, inFlight);
        }
        if (!work.equals("send")) {
            Scenario.check(arrivals(nameServer, topic).tryAcquire(count, 5, TimeUnit.MINUTES), "messages are missing");
        }
    }

    static void sendAsync(DefaultMQProducer producer, String topic, byte[] body, int count, int inFlight)
        throws Exception {
        Semaphore window = new Semaphore(inFlight);
        AtomicReference<Object> failure = new AtomicReference<>();
        SendCallback callback = new SendCallback() {
            public void onSuccess(SendResult result) {
                if (result.getSendStatus() != SendStatus.SEND_OK) failure.set(result);
                window.release();
            }

            public void onException(Throwable error) {
                failure.set(error);
                window.release();
            }
        };
        for (int sent = 0; sent < count && failure.get() == null; sent++) {
            window.acquire();
            producer.send(new Message(topic, body), callback);
        }
        window.acquire(inFlight);
        Scenario.equal(null, failure.get());
    }

    static void sendFromThreads(DefaultMQProducer producer, String topic, byte[] body, int count, int threadCount)
        throws Exception {
        AtomicInteger left = new AtomicInteger(count);
        Callable<Void> sender = () -> {
            while (left.getAndDecrement() > 0) {
                Scenario.equal(SendStatus.SEND_OK, producer.send(new Message(topic, body)).getSendStatus());
            }
            return null;
        };
        ExecutorService threads = Executors.newFixedThreadPool(threadCount);
        for (Future<Void> done : threads.invokeAll(Collections.nCopies(threadCount, sender))) done.get();
        threads.shutdown();
    }

    static DefaultMQProducer producer(String nameServer) throws Exception {
        if (!producers.containsKey(nameServer)) {
            DefaultMQProducer producer = new DefaultMQProducer("load");
            producer.setNamesrvAddr(nameServer);
            producers.put(nameServer, Scenario.started(producer));
        }
        return producers.get(nameServer);
    }

    /** One permit for each message consumed. The topic's consumer starts with the first call. */
    static Semaphore arrivals(String nameServer, String topic) throws Exception {
        if (!consumed.containsKey(nameServer + topic)) {
            Scenario.await("a route", () -> !producer(nameServer).fetchPublishMessageQueues(topic).isEmpty());
            Semaphore arrivals = new Semaphore(0);
            DefaultMQPushConsumer consumer = Scenario.configured(new DefaultMQPushConsumer("java-" + topic));
            consumer.setNamesrvAddr(nameServer);
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            consumer.subscribe(topic, "*");
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                arrivals.release(messages.size());
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
            consumer.start();
            consumed.put(nameServer + topic, arrivals);
        }
        return consumed.get(nameServer + topic);
    }
}
