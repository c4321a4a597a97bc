import java.util.*;
import java.util.concurrent.*;
import org.apache.commons.cli.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.protocol.header.*;
import org.apache.rocketmq.remoting.protocol.subscription.*;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.apache.rocketmq.tools.command.consumer.SetConsumeModeSubCommand;

/** POP with the 5.x client. Each public method is a scenario, and those named `qmesh…` are not Apache's behaviour. */
public class Popping extends Scenario {
    final MQClientAPIImpl api = producer.getDefaultMQProducerImpl().getMqClientFactory().getMQClientAPIImpl();
    final DefaultMQAdminExt admin = configured(new DefaultMQAdminExt());
    final List<MessageQueue> queues = open();
    final String broker;

    Popping() throws Exception {
        admin.start();
        broker = admin.examineTopicRouteInfo(topic).getBrokerDatas().get(0).selectBrokerAddr();
    }

    public static void main(String[] names) throws Exception {
        run(Popping.class, names);
    }

    public void aFailedMessageComesBackAlone() throws Exception {
        setMode("POP");
        List<String> attempts = new CopyOnWriteArrayList<>();
        member(message -> {
            attempts.add(text(message) + message.getReconsumeTimes() + message.getTopic());
            return text(message).equals("good") || message.getReconsumeTimes() > 0;
        });
        send(List.of("bad", "good"));
        await("the retry", () -> attempts.size() >= 3);
        equal(List.of("bad0" + topic, "bad1" + topic, "good0" + topic), attempts.stream().sorted().toList());
    }

    public void moreMembersThanQueuesShareTheWork() throws Exception {
        setMode("POP");
        Set<Integer> busy = ConcurrentHashMap.newKeySet();
        for (int index = 0; index <= queues.size(); index++) {
            int number = index;
            member(message -> busy.add(number) | inbox.add(message));
        }
        List<String> sent = new ArrayList<>();
        await("work for every member", () -> {
            sent.add("m" + sent.size());
            send(sent.subList(sent.size() - 1, sent.size()));
            return busy.size() > queues.size();
        });
        expect(inbox, sent);
        check(inbox.stream().allMatch(Popping::wasPopped), "some were pulled");
    }

    public void aRunningGroupChangesOverAndBack() throws Exception {
        member(inbox::add);
        List<String> sent = new ArrayList<>();
        for (String mode : List.of("PULL", "POP", "PULL")) {
            setMode(mode);
            int first = sent.size();
            await("a message by " + mode, () -> {
                sent.add(mode + sent.size());
                send(sent.subList(sent.size() - 1, sent.size()));
                List<String> recent = sent.subList(first, sent.size());
                return inbox.stream().anyMatch(each -> recent.contains(text(each)) && wasPopped(each) == mode.equals("POP"));
            });
        }
        await("every message", () -> texts(inbox).containsAll(sent));
    }

    public void aForwardedMessageIsAcknowledged() throws Exception {
        setMode("POP");
        member(message -> {
            if (text(message).equals("original")) {
                Message copy = message("copy");
                MessageAccessor.setProperties(copy, new HashMap<>(message.getProperties()));
                producer.send(copy);
            }
            return inbox.add(message);
        });
        send(List.of("original"));
        expect(inbox, List.of("original", "copy"));
        awaitNoLag();
    }

    public void invisibilityEndsUnlessChangedOrAcknowledged() throws Exception {
        setMode("POP");
        send(List.of("acked", "batch0", "batch1", "renewed", "left"));
        Map<String, MessageExt> popped = new HashMap<>();
        await("all six", () -> {
            pop(8000).forEach(message -> popped.put(text(message), message));
            return popped.size() == 6;
        });
        for (List<String> bodies : List.of(List.of("acked"), List.of("batch0", "batch1", OPENING))) {
            List<String> handles = bodies.stream().map(body -> handle(popped.get(body))).toList();
            equal(AckStatus.OK, answer(done -> api.batchAckMessageAsync(broker, PATIENCE_MS, done, topic, group, handles)));
        }
        MessageExt renewed = popped.get("renewed");
        ChangeInvisibleTimeRequestHeader change = new ChangeInvisibleTimeRequestHeader();
        change.setConsumerGroup(group);
        change.setTopic(topic);
        change.setQueueId(renewed.getQueueId());
        change.setOffset(renewed.getQueueOffset());
        change.setExtraInfo(handle(renewed));
        change.setInvisibleTime(600_000L);
        equal(AckStatus.OK, answer(done -> api.changeInvisibleTimeAsync("broker-a", broker, change, PATIENCE_MS, done)));
        await("what was left", () -> inbox.addAll(pop(600_000)));
        inbox.addAll(pop(600_000));
        equal(List.of("left"), texts(inbox));
    }

    public void qmeshFollowsTheRetryPolicyToADeadLetter() throws Exception {
        SubscriptionGroupConfig config = new SubscriptionGroupConfig();
        config.setGroupName(group);
        config.setRetryMaxTimes(17);
        config.getGroupRetryPolicy().setCustomizedRetryPolicy(new CustomizedRetryPolicy(new long[] {1000, 10}));
        admin.createAndUpdateSubscriptionGroupConfig(broker, config);
        setMode("POP");
        List<Long> times = new CopyOnWriteArrayList<>();
        member(message -> !times.add(now()));
        send(List.of("poison"));
        await("the dead letter", () -> admin.maxOffset(queues("%DLQ%" + group).get(0)) == 1);
        equal(18, times.size());
        check(times.get(1) - times.get(0) >= 1000, "the first retry came early: " + times);
        awaitNoLag();
    }

    public void qmeshMakesADeadLetterAtTheConsumersOwnLimit() throws Exception {
        SubscriptionGroupConfig config = new SubscriptionGroupConfig();
        config.setGroupName(group);
        config.getGroupRetryPolicy().setCustomizedRetryPolicy(new CustomizedRetryPolicy(new long[] {10}));
        admin.createAndUpdateSubscriptionGroupConfig(broker, config);
        setMode("POP");
        List<Integer> counts = new CopyOnWriteArrayList<>();
        member(2, message -> !counts.add(message.getReconsumeTimes()));
        send(List.of("poison"));
        await("the dead letter", () -> admin.maxOffset(queues("%DLQ%" + group).get(0)) == 1);
        equal(List.of(0, 1, 1), counts);
    }

    void setMode(String mode) throws Exception {
        SetConsumeModeSubCommand command = new SetConsumeModeSubCommand();
        Options options = command.buildCommandlineOptions(new Options());
        String[] words = {"-c", "DefaultCluster", "-t", topic, "-g", group, "-m", mode};
        synchronized (Popping.class) { // Two that start in one millisecond would share a client.
            command.execute(new DefaultParser().parse(options, words), options, null);
        }
    }

    interface Handler {
        boolean succeeds(MessageExt message) throws Exception;
    }

    void member(Handler handler) throws Exception {
        member(-1, handler);
    }

    /** Starts a member that asks the broker how to consume. */
    void member(int maxReconsumeTimes, Handler handler) throws Exception {
        DefaultMQPushConsumer consumer = consumer();
        consumer.setMaxReconsumeTimes(maxReconsumeTimes);
        consumer.setClientRebalance(false);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            try {
                boolean isDone = text(messages.get(0)).equals(OPENING) || handler.succeeds(messages.get(0));
                return isDone ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
            } catch (Exception error) {
                throw new IllegalStateException(error);
            }
        });
        consumer.start();
    }

    List<MessageExt> pop(long invisibleMs) throws Exception {
        PopMessageRequestHeader header = new PopMessageRequestHeader();
        header.setConsumerGroup(group);
        header.setTopic(topic);
        header.setQueueId(-1);
        header.setMaxMsgNums(32);
        header.setInvisibleTime(invisibleMs);
        header.setPollTime(2000);
        header.setBornTime(now());
        CompletableFuture<PopResult> result = new CompletableFuture<>();
        api.popMessageAsync("broker-a", broker, header, PATIENCE_MS, new PopCallback() {
            public void onSuccess(PopResult found) { result.complete(found); }

            public void onException(Throwable error) { result.completeExceptionally(error); }
        });
        return Objects.requireNonNullElse(result.get().getMsgFoundList(), List.of());
    }

    interface Request {
        void send(AckCallback done) throws Exception;
    }

    static AckStatus answer(Request request) throws Exception {
        CompletableFuture<AckResult> result = new CompletableFuture<>();
        request.send(new AckCallback() {
            public void onSuccess(AckResult answer) { result.complete(answer); }

            public void onException(Throwable error) { result.completeExceptionally(error); }
        });
        return result.get().getStatus();
    }

    void awaitNoLag() throws Exception {
        await("no lag", () -> admin.examineConsumeStats(group, topic).computeTotalDiff() == 0);
    }

    static String handle(MessageExt message) {
        return message.getProperty(MessageConst.PROPERTY_POP_CK);
    }

    static boolean wasPopped(MessageExt message) {
        return handle(message) != null;
    }
}
