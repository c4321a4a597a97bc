import java.io.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.*;

/** Sends to a topic until the file `stop` appears. One group consumes all along, and another after that. */
public class Chaos extends Scenario {
    final PrintStream history = new PrintStream(new FileOutputStream("history"), true);

    Chaos() throws Exception {}

    public static void main(String[] none) throws Exception {
        new Chaos().work();
    }

    void work() throws Exception {
        open();
        read("consumed");
        producer.setSendMsgTimeout(3000);
        producer.setRetryTimesWhenSendFailed(0);
        for (int number = 0; !new File("stop").exists(); number++) {
            history.println("sent " + number);
            try {
                SendResult sent = producer.send(message("" + number));
                equal(SendStatus.SEND_OK, sent.getSendStatus());
                record("confirmed", "" + number, sent.getMessageQueue().getQueueId(), sent.getQueueOffset());
            } catch (Exception error) {
                Thread.sleep(200);
            }
            Thread.sleep(40);
        }
        read("kept");
    }

    void read(String reader) throws Exception {
        DefaultMQPushConsumer consumer = consumer();
        consumer.setConsumerGroup(reader);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            for (var each : messages) {
                if (!text(each).equals(OPENING)) record(reader, text(each), each.getQueueId(), each.getQueueOffset());
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
    }

    void record(String event, String id, int queue, long offset) {
        history.println(event + " " + id + " " + queue + " " + offset);
    }
}
