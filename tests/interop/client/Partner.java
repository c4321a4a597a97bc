import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.producer.selector.SelectMessageQueueByHash;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

/** Apache's client, working beside qmesh's as lines of input direct. Its answers begin with "= ". */
public class Partner {
    static final Queue<MessageExt> inbox = new ConcurrentLinkedQueue<>();
    static DefaultMQProducer producer;
    static DefaultMQPushConsumer consumer;

    public static void main(String[] none) {
        try {
            producer = Scenario.started(new DefaultMQProducer("partner"));
            for (Scanner lines = new Scanner(System.in, "UTF-8"); lines.hasNextLine(); ) {
                for (Object item : run(lines.nextLine().split(" "))) System.out.println("= " + item);
                System.out.println("END OF COMMAND");
            }
        } catch (Throwable error) {
            error.printStackTrace();
        }
        System.exit(0);
    }

    static Collection<?> run(String[] words) throws Exception {
        switch (words[0]) {
            case "join" -> join(words[1], words[2], words[3].equals("ordered"));
            case "leave" -> consumer.shutdown();
            case "inbox" -> { return Scenario.texts(inbox); }
            case "queues" -> {
                return consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet()
                    .stream().filter(queue -> queue.getTopic().equals(words[1])).map(MessageQueue::getQueueId).toList();
            }
            case "send" -> {
                Message message = new Message(words[1], "tag", "one two", words[2].repeat(5000).getBytes("UTF-8"));
                return List.of(producer.send(message, new SelectMessageQueueByHash(), words[2]).getMsgId());
            }
            case "request" -> {
                // In 5.3.3 the other forms of request() give up as soon as the request is stored.
                CompletableFuture<Message> reply = new CompletableFuture<>();
                MessageQueue queue = producer.fetchPublishMessageQueues(words[1]).get(0);
                producer.request(new Message(words[1], words[2].getBytes()), queue, new RequestCallback() {
                    public void onSuccess(Message message) { reply.complete(message); }
                    public void onException(Throwable error) { reply.completeExceptionally(error); }
                }, Scenario.PATIENCE_MS);
                return List.of(Scenario.text(reply.get()));
            }
            case "allocate" -> {
                List<MessageQueue> queues = new ArrayList<>();
                for (int id = 0; id < Integer.parseInt(words[1]); id++) queues.add(new MessageQueue("t", "b", id));
                List<String> members = Arrays.stream(words).skip(2).sorted().toList();
                return Arrays.stream(words).skip(2)
                    .map(member -> new AllocateMessageQueueAveragely().allocate("g", member, queues, members))
                    .map(share -> share.stream().map(MessageQueue::getQueueId).toList()).toList();
            }
            default -> throw new IllegalArgumentException(words[0]);
        }
        return List.of();
    }

    static void join(String group, String topic, boolean ordered) throws Exception {
        inbox.clear();
        consumer = Scenario.configured(new DefaultMQPushConsumer(group));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAwaitTerminationMillisWhenShutdown(Scenario.PATIENCE_MS);
        consumer.subscribe(topic, "*");
        if (ordered) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                inbox.addAll(messages);
                return ConsumeOrderlyStatus.SUCCESS;
            });
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
                messages.forEach(Partner::accept);
                return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
            });
        }
        consumer.start();
    }

    static void accept(MessageExt message) {
        inbox.add(message);
        if (MessageUtil.getReplyToClient(message) == null) return;
        try {
            producer.send(MessageUtil.createReplyMessage(message, "from Java".getBytes()));
        } catch (Exception error) {
            throw new IllegalStateException(error);
        }
    }
}
