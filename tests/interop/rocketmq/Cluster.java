import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.producer.*;

/** Sends without a pause to a topic on two brokers, while commands on standard input ask how that is going. */
public class Cluster extends Scenario {
    final Queue<String> acknowledged = new ConcurrentLinkedQueue<>();
    final Map<String, Integer> counts = new ConcurrentHashMap<>();
    volatile boolean sending = true;

    Cluster() throws Exception {}

    public static void main(String[] none) throws Exception {
        new Cluster().serve();
        System.exit(0);
    }

    void serve() throws Exception {
        await("two brokers", () -> brokersOf("TBW102") == 2);
        producer.createTopic("TBW102", topic, 4, Map.of());
        await("the topic on both", () -> brokersOf(topic) == 2);
        List<Thread> senders = numbered("s", 4).stream().map(name -> new Thread(() -> keepSending(name))).toList();
        senders.forEach(Thread::start);
        for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); System.out.println("\nEND OF COMMAND")) {
            if (lines.nextLine().equals("counts")) {
                counts.forEach((outcome, count) -> System.out.println("COUNT " + outcome + " " + count));
                continue;
            }
            sending = false;
            for (Thread sender : senders) sender.join();
            await("both brokers again", () -> brokersOf(topic) == 2);
            consumer().start();
            await("all that was acknowledged", () -> new HashSet<>(texts(inbox)).containsAll(acknowledged));
            System.out.println("consumed " + acknowledged.size());
        }
    }

    void keepSending(String sender) {
        for (int number = 0; sending && number < 100_000; number++) {
            String body = sender + "-" + number, outcome = "failed";
            try {
                SendResult sent = producer.send(message(body));
                equal(SendStatus.SEND_OK, sent.getSendStatus());
                acknowledged.add(body);
                outcome = sent.getMessageQueue().getBrokerName();
                Thread.sleep(10);
            } catch (Exception | AssertionError error) {
                error.printStackTrace();
            }
            counts.merge(outcome, 1, Integer::sum);
        }
    }

    long brokersOf(String name) throws Exception {
        return producer.fetchPublishMessageQueues(name).stream().map(queue -> queue.getBrokerName()).distinct().count();
    }
}
