import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.*;
import org.apache.rocketmq.client.apis.producer.Producer;

/**
 * Load from Apache's Java SDK, one run for each line of input, so that the JVM stays warm:
 *
 * <pre>ENDPOINTS TOPIC COUNT SIZE IN_FLIGHT TLS</pre>
 *
 * A run ends when COUNT messages are sent and consumed. A server's producer and push consumer stay up between runs.
 */
public class GrpcLoad {
    record Clients(Producer producer, Semaphore arrivals) {}

    static final ClientServiceProvider sdk = ClientServiceProvider.loadService();

    public static void main(String[] none) {
        Map<String, Clients> clients = new HashMap<>();
        try {
            for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); System.out.println("END OF COMMAND")) {
                String[] words = lines.nextLine().split(" ");
                if (!clients.containsKey(words[0])) clients.put(words[0], start(words[0], words[1], words[5]));
                int[] numbers = Arrays.stream(words, 2, 5).mapToInt(Integer::parseInt).toArray();
                run(clients.get(words[0]), words[1], numbers[0], numbers[1], numbers[2]);
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        System.exit(0);
    }

    static Clients start(String endpoints, String topic, String tls) throws Exception {
        ClientConfiguration configuration = ClientConfiguration.newBuilder().setEndpoints(endpoints)
            .enableSsl(Boolean.parseBoolean(tls)).setRequestTimeout(Duration.ofSeconds(30)).build();
        Semaphore arrivals = new Semaphore(0);
        sdk.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(topic)
            .setSubscriptionExpressions(Map.of(topic, FilterExpression.SUB_ALL))
            .setMessageListener(view -> {
                arrivals.release();
                return ConsumeResult.SUCCESS;
            }).build();
        return new Clients(sdk.newProducerBuilder().setClientConfiguration(configuration).setTopics(topic).build(), arrivals);
    }

    static void run(Clients clients, String topic, int count, int size, int inFlight) throws Exception {
        byte[] body = new byte[size];
        new Random(1).nextBytes(body);
        Semaphore window = new Semaphore(inFlight);
        AtomicReference<Throwable> failure = new AtomicReference<>();
        for (int sent = 0; sent < count && failure.get() == null; sent++) {
            window.acquire();
            clients.producer.sendAsync(sdk.newMessageBuilder().setTopic(topic).setBody(body).build())
                .whenComplete((receipt, error) -> {
                    if (error != null) failure.set(error);
                    window.release();
                });
        }
        window.acquire(inFlight);
        if (failure.get() != null) throw new AssertionError("a send failed", failure.get());
        if (!clients.arrivals.tryAcquire(count, 2, TimeUnit.MINUTES)) throw new AssertionError("messages are missing");
    }
}
