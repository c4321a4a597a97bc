import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.acl.common.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.RPCHook;

/** A user's signed requests, for the 4.9 and the 5.x client. The arguments are its access key and its secret key. */
public class Secured {
    static final String TOPIC = "shop-" + UUID.randomUUID(), GROUP = "shop-" + UUID.randomUUID();

    public static void main(String[] login) {
        try {
            RPCHook hook = hook(login[0], login[1]);
            DefaultMQProducer producer = Scenario.started(new DefaultMQProducer("makers", hook));
            sendAndConsume(producer, hook);
            System.out.println("RESULT consumed");
            report("forbidden topic", () -> producer.send(message("payroll", "x")));

            DefaultMQProducer forger = Scenario.started(new DefaultMQProducer("forgers", hook(login[0], "guessed")));
            report("wrong secret", () -> forger.fetchPublishMessageQueues(TOPIC));
            report("wrong secret's send", () -> forger.send(message(TOPIC, "forged")));
        } catch (Throwable error) {
            error.printStackTrace();
        }
        System.exit(0);
    }

    static void sendAndConsume(DefaultMQProducer producer, RPCHook hook) throws Exception {
        producer.send(message(TOPIC, "plain"));
        producer.send(List.of(message(TOPIC, "batch0"), message(TOPIC, "batch1")));
        producer.sendOneway(message(TOPIC, "oneway"));
        producer.send(message(TOPIC, "failing"));

        Queue<MessageExt> inbox = new ConcurrentLinkedQueue<>();
        DefaultMQPushConsumer consumer = new DefaultMQPushConsumer(GROUP, hook, new AllocateMessageQueueAveragely());
        Scenario.configured(consumer).subscribe(TOPIC, "*");
        consumer.subscribe("%DLQ%" + GROUP, "*");
        consumer.setHeartbeatBrokerInterval(1000);
        consumer.setMaxReconsumeTimes(0);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            MessageExt message = messages.get(0);
            if (Scenario.text(message).equals("failing") && message.getReconsumeTimes() == 0) {
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
            inbox.add(message);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        Scenario.expect(inbox, List.of("plain", "batch0", "batch1", "oneway", "failing"));
    }

    static RPCHook hook(String accessKey, String secretKey) {
        return new AclClientRPCHook(new SessionCredentials(accessKey, secretKey));
    }

    static Message message(String topic, String body) {
        return new Message(topic, "größe", body.getBytes());
    }

    static void report(String what, Callable<?> action) throws Exception {
        String causes = "";
        for (Throwable error = Scenario.refused(Exception.class, action); error != null; error = error.getCause()) {
            causes += " " + error.getMessage();
        }
        System.out.println("RESULT " + what + ":" + causes.replace('\n', ' '));
    }
}
