import java.util.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.message.*;

/** A group that wants the tag `paid`, and fails each message until it is told to `recover`. */
public class Failing extends Scenario {
    volatile boolean hasRecovered;

    Failing() throws Exception {}

    public static void main(String[] arguments) throws Exception {
        Failing failing = new Failing();
        serve(words -> {
            switch (words[0]) {
                case "fail" -> failing.fail();
                case "recover" -> failing.hasRecovered = true;
                default -> failing.receive();
            }
        });
    }

    void fail() throws Exception {
        MessageQueue queue = open().get(0);
        producer.send(new Message(topic, "new", "unwanted", "passed over".getBytes()), queue);
        SendResult sent = producer.send(new Message(topic, "paid", "o-17", "poison".getBytes()), queue);
        DefaultMQPushConsumer consumer = consumer();
        consumer.subscribe(topic, "paid");
        consumer.setMaxReconsumeTimes(1);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            if (hasRecovered) return into(inbox).consumeMessage(messages, context);
            context.setDelayLevelWhenNextConsume(1);
            return ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        consumer.start();
        System.out.println(String.join(" ", "SENT", topic, group, sent.getMsgId(), sent.getOffsetMsgId()));
    }

    void receive() throws Exception {
        expect(inbox, List.of("poison"));
        MessageExt got = inbox.peek();
        System.out.println(String.join(" ", "GOT", got.getTopic(), got.getTags(), got.getKeys(), got.getMsgId()));
    }
}
