import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.producer.*;

/** Sends without a pause to a topic on two brokers, under the commands `send`, `counts` and `consume`. */
public class Cluster extends Scenario {
    final Queue<String> acknowledged = new ConcurrentLinkedQueue<>();
    final Queue<Throwable> failures = new ConcurrentLinkedQueue<>();
    final Map<String, Integer> counts = new ConcurrentHashMap<>();
    final List<Thread> senders = numbered("s", 4).stream().map(name -> new Thread(() -> keepSending(name))).toList();
    volatile boolean sending = true;

    Cluster() throws Exception {}

    public static void main(String[] none) throws Exception {
        Cluster cluster = new Cluster();
        serve(words -> {
            switch (words[0]) {
                case "send" -> cluster.startSending();
                case "counts" -> cluster.counts.forEach((key, sum) -> System.out.println("COUNT " + key + " " + sum));
                default -> cluster.stopAndConsume();
            }
        });
    }

    void startSending() throws Exception {
        await("two brokers", () -> brokersOf("TBW102") == 2);
        producer.createTopic("TBW102", topic, 4, Map.of());
        await("the topic on both", () -> brokersOf(topic) == 2);
        // The client may overlook a send that is open when its connection closes. This leaves it time to try again.
        producer.setSendMsgMaxTimeoutPerRequest(10_000);
        senders.forEach(Thread::start);
    }

    void stopAndConsume() throws Exception {
        sending = false;
        for (Thread sender : senders) sender.join();
        consumer().start();
        await("all that was acknowledged", () -> new HashSet<>(texts(inbox)).containsAll(acknowledged));
        System.out.println("consumed " + acknowledged.size() + ", failures " + failures);
    }

    void keepSending(String sender) {
        for (int number = 0; sending && number < 100_000; number++) {
            String body = sender + "-" + number;
            try {
                SendResult sent = producer.send(message(body));
                equal(SendStatus.SEND_OK, sent.getSendStatus());
                acknowledged.add(body);
                counts.merge(sent.getMessageQueue().getBrokerName(), 1, Integer::sum);
                Thread.sleep(10);
            } catch (Exception | AssertionError error) {
                failures.add(error);
            }
        }
    }

    long brokersOf(String name) throws Exception {
        return producer.fetchPublishMessageQueues(name).stream().map(queue -> queue.getBrokerName()).distinct().count();
    }
}
