import static java.nio.charset.StandardCharsets.UTF_8;

import java.lang.reflect.*;
import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

/** One scenario's own topic, group, producer and inbox. It compiles against the 4.9 and the 5.x client. */
public class Scenario {
    static final int PATIENCE_MS = 120_000;
    static final String OPENING = "opening";

    final String topic = "t" + UUID.randomUUID(), group = "g" + topic;
    final Queue<MessageExt> inbox = new ConcurrentLinkedQueue<>();
    final DefaultMQProducer producer = started(new DefaultMQProducer("p" + topic));

    Scenario() throws Exception {}

    /** Runs the named methods of `suite` side by side, and prints a line for each. */
    static void run(Class<? extends Scenario> suite, String... names) throws Exception {
        ExecutorService threads = Executors.newFixedThreadPool(12);
        for (String name : names) {
            threads.execute(() -> {
                try {
                    suite.getDeclaredMethod(name).invoke(suite.getDeclaredConstructor().newInstance());
                    System.out.println("RESULT " + name + " ok");
                } catch (Throwable error) {
                    Throwable cause = error instanceof InvocationTargetException ? error.getCause() : error;
                    System.out.println("RESULT " + name + " " + cause.toString().replace('\n', ' '));
                    cause.printStackTrace();
                }
            });
        }
        threads.shutdown();
        threads.awaitTermination(1, TimeUnit.HOURS);
        System.exit(0);
    }

    interface Commands {
        void answer(String... words) throws Exception;
    }

    /** Answers each line of input in turn, and exits at the end of input or on a failure. */
    static void serve(Commands commands) {
        try {
            for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); System.out.println("\nEND OF COMMAND")) {
                commands.answer(lines.nextLine().split(" "));
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        System.exit(0);
    }

    static <C extends ClientConfig> C configured(C client) {
        client.setInstanceName(UUID.randomUUID().toString());
        client.setMqClientApiTimeout(30_000);
        client.setPollNameServerInterval(1000);
        return client;
    }

    static <P extends DefaultMQProducer> P started(P producer) throws Exception {
        configured(producer).setSendMsgTimeout(60_000);
        producer.start();
        return producer;
    }

    Message message(String body) {
        return new Message(topic, body.getBytes(UTF_8));
    }

    /** Sends each body in turn, round the queues. */
    void send(List<String> bodies) throws Exception {
        for (String body : bodies) equal(SendStatus.SEND_OK, producer.send(message(body)).getSendStatus());
    }

    /** Creates the topic with a message that inboxes ignore, and returns its queues in order. */
    List<MessageQueue> open() throws Exception {
        producer.send(message(OPENING), (queues, message, key) -> Collections.max(queues), null);
        return queues(topic);
    }

    List<MessageQueue> queues(String name) throws Exception {
        await("a route for " + name, () -> !producer.fetchPublishMessageQueues(name).isEmpty());
        return producer.fetchPublishMessageQueues(name).stream().sorted().toList();
    }

    /** A member of the group, not yet started, that reads the topic from its start into the inbox. */
    DefaultMQPushConsumer consumer() throws Exception {
        DefaultMQPushConsumer consumer = configured(new DefaultMQPushConsumer(group));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setConsumeThreadMin(2);
        consumer.subscribe(topic, "*");
        consumer.registerMessageListener(into(inbox));
        return consumer;
    }

    static MessageListenerConcurrently into(Queue<MessageExt> inbox) {
        return (messages, context) -> {
            messages.stream().filter(message -> !text(message).equals(OPENING)).forEach(inbox::add);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        };
    }

    /** Starts a member, and checks that it gets these bodies and no others. */
    void consume(List<String> bodies) throws Exception {
        queues(topic);
        consumer().start();
        expect(inbox, bodies);
    }

    static void expect(Queue<MessageExt> inbox, List<String> bodies) throws Exception {
        await(bodies.size() + " messages", () -> texts(inbox).containsAll(bodies));
        equal(bodies.stream().sorted().toList(), texts(inbox).stream().sorted().toList());
    }

    static List<String> numbered(String prefix, int count) {
        return java.util.stream.IntStream.range(0, count).mapToObj(number -> prefix + number).toList();
    }

    static String text(Message message) {
        return new String(message.getBody(), UTF_8);
    }

    static List<String> texts(Collection<MessageExt> messages) {
        return messages.stream().map(Scenario::text).toList();
    }

    /** Polls until the condition holds. One that throws does not hold yet. */
    static void await(String what, Callable<Boolean> condition) throws Exception {
        Exception last = null;
        for (long end = now() + PATIENCE_MS; now() < end; Thread.sleep(100)) {
            try {
                if (condition.call()) return;
            } catch (Exception error) {
                last = error;
            }
        }
        throw new AssertionError("waited in vain for " + what + (last == null ? "" : ": " + last));
    }

    static <E extends Exception> E refused(Class<E> kind, Callable<?> action) throws Exception {
        try {
            action.call();
        } catch (Exception error) {
            if (kind.isInstance(error)) return kind.cast(error);
            throw error;
        }
        throw new AssertionError("expected " + kind.getSimpleName());
    }

    static void equal(Object expected, Object actual) {
        check(Objects.deepEquals(expected, actual), "expected " + expected + " but got " + actual);
    }

    static void check(boolean holds, String complaint) {
        if (!holds) throw new AssertionError(complaint);
    }

    static long now() {
        return System.currentTimeMillis();
    }
}
