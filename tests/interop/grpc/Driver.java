import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.apis.*;
import org.apache.rocketmq.client.apis.consumer.*;
import org.apache.rocketmq.client.apis.message.*;
import org.apache.rocketmq.client.apis.producer.*;
import org.apache.rocketmq.client.java.impl.producer.SendReceiptImpl;

/** Apache's Java SDK behind the commands that sdks.py describes. */
public class Driver {
    static final ClientServiceProvider sdk = ClientServiceProvider.loadService();
    static final Map<String, MessageView> received = new ConcurrentHashMap<>();
    static final Queue<String> pushed = new ConcurrentLinkedQueue<>();
    static ClientConfiguration configuration;
    static Producer producer;
    static SimpleConsumer consumer;

    public static void main(String[] none) {
        for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); System.out.println("END OF COMMAND")) {
            String[] words = lines.nextLine().split(" ");
            Map<String, String> fields = new HashMap<>();
            Arrays.stream(words).skip(1).map(word -> word.split("=", 2)).forEach(pair -> fields.put(pair[0], pair[1]));
            try {
                run(words[0], fields);
            } catch (Exception error) {
                for (Throwable each = error; each != null; each = each.getCause()) System.out.println("ERROR " + each);
            }
        }
        System.exit(0);
    }

    static void run(String command, Map<String, String> fields) throws Exception {
        String topic = fields.get("topic"), group = fields.get("group");
        Duration seconds = Duration.ofSeconds(Long.parseLong(fields.getOrDefault("seconds", "0")));
        switch (command) {
            case "configure" -> configure(fields);
            case "producer" -> producer = sdk.newProducerBuilder().setClientConfiguration(configuration)
                .setTopics(topic).setTransactionChecker(view -> TransactionResolution.COMMIT).build();
            case "send" -> send(fields);
            case "recall" -> System.out.println(producer.recallMessage(topic, fields.get("handle")).getMessageId());
            case "simple" -> consumer = sdk.newSimpleConsumerBuilder().setClientConfiguration(configuration)
                .setConsumerGroup(group).setSubscriptionExpressions(subscription(fields))
                .setAwaitDuration(Duration.ofSeconds(1)).build();
            case "receive" -> consumer.receive(32, seconds).forEach(view -> System.out.println(describe(view)));
            case "ack" -> consumer.ack(received.get(fields.get("id")));
            case "hide" -> consumer.changeInvisibleDuration(received.get(fields.get("id")), seconds);
            case "push" -> sdk.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(group)
                .setSubscriptionExpressions(subscription(fields)).setMessageListener(Driver::consume).build();
            case "pushed" -> {
                while (!pushed.isEmpty()) System.out.println(pushed.remove());
            }
            default -> throw new IllegalArgumentException(command);
        }
    }

    static void configure(Map<String, String> fields) {
        ClientConfigurationBuilder builder = ClientConfiguration.newBuilder().setEndpoints(fields.get("endpoints"));
        if (fields.containsKey("tls")) builder.enableSsl(fields.get("tls").equals("true"));
        if (fields.containsKey("user")) {
            builder.setCredentialProvider(new StaticSessionCredentialsProvider(fields.get("user"), fields.get("secret")));
        }
        configuration = builder.setRequestTimeout(Duration.ofSeconds(20)).build();
    }

    static void send(Map<String, String> fields) throws Exception {
        MessageBuilder message = sdk.newMessageBuilder().setTopic(fields.get("topic"));
        message.setBody(fields.get("body").getBytes(StandardCharsets.UTF_8));
        if (fields.containsKey("tag")) message.setTag(fields.get("tag"));
        if (fields.containsKey("key")) message.setKeys(fields.get("key"));
        if (fields.containsKey("colour")) message.addProperty("colour", fields.get("colour"));
        if (fields.containsKey("group")) message.setMessageGroup(fields.get("group"));
        if (fields.containsKey("due")) message.setDeliveryTimestamp(1000 * Long.parseLong(fields.get("due")));
        SendReceipt receipt;
        if (fields.containsKey("verdict")) {
            Transaction transaction = producer.beginTransaction();
            receipt = producer.send(message.build(), transaction);
            if (fields.get("verdict").equals("commit")) transaction.commit();
            if (fields.get("verdict").equals("rollback")) transaction.rollback();
        } else {
            receipt = producer.send(message.build());
        }
        System.out.println(receipt.getMessageId() + "|" + ((SendReceiptImpl) receipt).getRecallHandle());
    }

    static Map<String, FilterExpression> subscription(Map<String, String> fields) {
        return Map.of(fields.get("topic"), new FilterExpression(fields.get("tags")));
    }

    static ConsumeResult consume(MessageView view) {
        pushed.add(describe(view));
        return body(view).startsWith("bad") ? ConsumeResult.FAILURE : ConsumeResult.SUCCESS;
    }

    static String body(MessageView view) {
        return StandardCharsets.UTF_8.decode(view.getBody()).toString();
    }

    static String describe(MessageView view) {
        received.put(view.getMessageId().toString(), view);
        return String.join("|", view.getMessageId().toString(), body(view), view.getTag().orElse(""),
            String.join(",", view.getKeys()), view.getMessageGroup().orElse(""),
            view.getProperties().getOrDefault("colour", ""), "" + view.getDeliveryAttempt());
    }
}
