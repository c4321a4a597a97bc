import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.store.*;
import org.apache.rocketmq.client.exception.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.UtilAll;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;

/** Every way to send and to consume. Each public method is a scenario; those that wait longest come first. */
@SuppressWarnings("deprecation")
public class Scenarios extends Scenario {
    Scenarios() throws Exception {}

    public static void main(String[] names) throws Exception {
        run(Scenarios.class, names);
    }

    public void retryBacksOffThenDeadLetters() throws Exception {
        SendResult sent = producer.send(new Message(topic, "tag", "poison".getBytes()));
        queues(topic);
        List<Long> times = new CopyOnWriteArrayList<>();
        List<String> attempts = new CopyOnWriteArrayList<>();
        DefaultMQPushConsumer failing = consumer();
        failing.setMaxReconsumeTimes(2);
        failing.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            MessageExt message = messages.get(0);
            times.add(now());
            attempts.add(message.getReconsumeTimes() + message.getTopic() + message.getTags() + message.getMsgId());
            if (message.getReconsumeTimes() > 0) context.setDelayLevelWhenNextConsume(1);
            return ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        failing.start();
        DefaultMQPullConsumer reader = puller();
        MessageQueue deadLetters = queues("%DLQ%" + group).get(0);
        await("the dead letter", () -> reader.pull(deadLetters, "*", 0, 32).getMsgFoundList() != null);
        equal(List.of("poison"), texts(reader.pull(deadLetters, "*", 0, 32).getMsgFoundList()));
        equal(numbered("", 3).stream().map(count -> count + topic + "tag" + sent.getMsgId()).toList(), attempts);
        check(times.get(1) - times.get(0) >= 10_000, "the first retry came early: " + times);
    }

    public void transactions() throws Exception {
        List<MessageQueue> queues = open();
        Set<String> checked = ConcurrentHashMap.newKeySet();
        TransactionMQProducer transactional = new TransactionMQProducer("x" + topic);
        transactional.setTransactionListener(new TransactionListener() {
            public LocalTransactionState executeLocalTransaction(Message message, Object verdict) {
                return (LocalTransactionState) verdict;
            }

            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                checked.add(text(message));
                return text(message).startsWith("commit")
                    ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.ROLLBACK_MESSAGE;
            }
        });
        started(transactional);
        transactional.sendMessageInTransaction(message("roll back"), LocalTransactionState.ROLLBACK_MESSAGE);
        transactional.sendMessageInTransaction(message("roll back later"), LocalTransactionState.UNKNOW);
        transactional.sendMessageInTransaction(message("commit"), LocalTransactionState.COMMIT_MESSAGE);
        transactional.sendMessageInTransaction(message("commit later"), LocalTransactionState.UNKNOW);
        await("both checks", () -> checked.containsAll(List.of("commit later", "roll back later")));
        consumer().start();
        await("both commits", () -> texts(inbox).containsAll(List.of("commit", "commit later")));
        for (MessageQueue queue : queues) producer.send(message("end" + queue.getQueueId()), queue);
        await("each queue's end", () -> texts(inbox).containsAll(numbered("end", 4)));
        check(texts(inbox).stream().noneMatch(body -> body.startsWith("roll")), "got " + texts(inbox));
    }

    public void consumerStartsBeforeItsTopicExists() throws Exception {
        DefaultMQPushConsumer early = consumer();
        early.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_LAST_OFFSET);
        early.start();
        send(List.of("first"));
        expect(inbox, List.of("first"));
    }

    public void orderedConsumersKeepEachKeysOrder() throws Exception {
        open();
        Map<String, List<String>> handled = new ConcurrentHashMap<>();
        Set<String> failedOnce = ConcurrentHashMap.newKeySet();
        for (int member = 0; member < 2; member++) {
            DefaultMQPushConsumer ordered = consumer();
            ordered.subscribe(topic, "step");
            ordered.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                String key = messages.get(0).getKeys(), step = text(messages.get(0));
                if (step.equals("5") && failedOnce.add(key)) return ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
                handled.computeIfAbsent(key, any -> new CopyOnWriteArrayList<>()).add(step);
                return ConsumeOrderlyStatus.SUCCESS;
            });
            ordered.start();
        }
        for (String step : numbered("", 10)) {
            for (int key = 0; key < 4; key++) {
                Message message = new Message(topic, "step", "k" + key, step.getBytes());
                producer.send(message, (queues, any, index) -> queues.get((int) index), key);
            }
        }
        await("every last step", () -> handled.values().stream().filter(steps -> steps.contains("9")).count() == 4);
        for (List<String> steps : handled.values()) equal(numbered("", 10), steps.stream().distinct().toList());
    }

    public void delayLevel() throws Exception {
        Message late = message("late");
        late.setDelayTimeLevel(2);
        arrivesNoSoonerThan(now() + 5000, late);
    }

    public void timer() throws Exception {
        Message late = message("late");
        long due = (now() / 1000 + 8) * 1000;
        MessageAccessor.putProperty(late, "TIMER_DELIVER_MS", String.valueOf(due));
        arrivesNoSoonerThan(due - 1000, late); // Apache's timer has a precision of one second.
    }

    private void arrivesNoSoonerThan(long due, Message late) throws Exception {
        open();
        producer.send(late);
        consume(List.of("late"));
        check(now() >= due, "it came " + (due - now()) + " ms early");
    }

    public void membersShareQueuesAndTakeOver() throws Exception {
        open();
        DefaultMQPushConsumer first = consumer(), second = consumer();
        Queue<MessageExt> secondInbox = new ConcurrentLinkedQueue<>();
        second.registerMessageListener(into(secondInbox));
        first.start();
        await("one member to hold all", () -> queuesHeld(first) == 4);
        second.start();
        await("an even split", () -> queuesHeld(first) == 2 && queuesHeld(second) == 2);
        send(numbered("shared", 8));
        await("4 messages each", () -> inbox.size() == 4 && secondInbox.size() == 4);
        first.shutdown();
        send(numbered("alone", 8));
        await("the survivor to get all", () -> texts(secondInbox).containsAll(numbered("alone", 8)));
    }

    private long queuesHeld(DefaultMQPushConsumer member) {
        return member.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet().stream()
            .filter(queue -> queue.getTopic().equals(topic)).count();
    }

    public void syncSendKeepsEveryField() throws Exception {
        Message message = new Message(topic, "größe", "k1 k2", 7, new byte[] {0, 1, 2, -1}, true);
        message.putUserProperty("city", "杭州");
        long before = now();
        SendResult sent = producer.send(message);
        equal(SendStatus.SEND_OK, sent.getSendStatus());
        equal(4, queues(topic).size());
        consumer().start();
        await("the message", () -> !inbox.isEmpty());
        MessageClientExt got = (MessageClientExt) inbox.peek();
        equal(new byte[] {0, 1, 2, -1}, got.getBody());
        equal(UtilAll.crc32(got.getBody()), got.getBodyCRC());
        equal(List.of(topic, "größe", "k1 k2", 7, "杭州", 0),
            List.of(got.getTopic(), got.getTags(), got.getKeys(), got.getFlag(), got.getUserProperty("city"),
                got.getReconsumeTimes()));
        equal(List.of(sent.getMsgId(), sent.getOffsetMsgId(), sent.getMessageQueue().getQueueId(), 0L),
            List.of(got.getMsgId(), got.getOffsetMsgId(), got.getQueueId(), got.getQueueOffset()));
        check(before <= got.getBornTimestamp() && got.getBornTimestamp() <= got.getStoreTimestamp(), "times: " + got);
    }

    public void asyncSend() throws Exception {
        open();
        Queue<Object> outcomes = new ConcurrentLinkedQueue<>();
        for (String body : numbered("m", 200)) {
            producer.send(message(body), new SendCallback() {
                public void onSuccess(SendResult result) { outcomes.add(result.getSendStatus()); }
                public void onException(Throwable error) { outcomes.add(error); }
            });
        }
        await("every callback", () -> outcomes.size() == 200);
        equal(Set.of(SendStatus.SEND_OK), Set.copyOf(outcomes));
        consume(numbered("m", 200));
    }

    public void onewaySend() throws Exception {
        for (String body : numbered("m", 20)) producer.sendOneway(message(body));
        consume(numbered("m", 20));
    }

    public void batchSend() throws Exception {
        SendResult sent = producer.send(numbered("", 10).stream().map(this::message).toList());
        equal(10, sent.getOffsetMsgId().split(",").length);
        consume(numbered("", 10));
        for (MessageExt got : inbox) equal(text(got), String.valueOf(got.getQueueOffset()));
    }

    public void compressedSend() throws Exception {
        List<String> large = List.of("squeeze ".repeat(100_000));
        send(large);
        consume(large);
        check(inbox.peek().getStoreSize() < 100_000, "it was stored uncompressed");
    }

    public void oversizedMessageIsRefused() throws Exception {
        open();
        producer.setMaxMessageSize(8 << 20);
        producer.setCompressMsgBodyOverHowmuch(8 << 20);
        equal(13, refused(MQBrokerException.class, () -> producer.send(new Message(topic, new byte[5 << 20])))
            .getResponseCode());
        List<String> large = List.of("x".repeat(4_000_000));
        send(large);
        consume(large);
    }

    public void requestAndReply() throws Exception {
        MessageQueue queue = open().get(0);
        DefaultMQPushConsumer responder = consumer();
        responder.subscribe(topic, "ask");
        responder.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            try {
                Message request = messages.get(0);
                producer.send(MessageUtil.createReplyMessage(request, ("re " + text(request)).getBytes()));
            } catch (Exception error) {
                error.printStackTrace();
            }
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        responder.start();
        DefaultMQProducer asker = started(new DefaultMQProducer("a" + topic));
        // In 5.3.3 the other forms of request() give up as soon as the request is stored, whatever the broker.
        CompletableFuture<Message> reply = new CompletableFuture<>();
        asker.request(new Message(topic, "ask", "ping".getBytes()), queue, new RequestCallback() {
            public void onSuccess(Message message) { reply.complete(message); }
            public void onException(Throwable error) { reply.completeExceptionally(error); }
        }, PATIENCE_MS);
        equal("re ping", text(reply.get(PATIENCE_MS, TimeUnit.MILLISECONDS)));
    }

    public void tagFilter() throws Exception {
        for (String tag : List.of("red", "green", "blue")) {
            for (String body : numbered(tag, 4)) producer.send(new Message(topic, tag, body.getBytes()));
        }
        queues(topic);
        DefaultMQPushConsumer picky = consumer();
        picky.subscribe(topic, "red || blue");
        picky.start();
        expect(inbox, List.of("red0", "red1", "red2", "red3", "blue0", "blue1", "blue2", "blue3"));
    }

    public void sqlFilter() throws Exception {
        MessageQueue queue = open().get(0);
        for (int size = 0; size < 10; size++) {
            Message message = new Message(topic, size % 2 == 0 ? "even" : "odd", ("m" + size).getBytes());
            message.putUserProperty("size", String.valueOf(size));
            producer.send(message, queue);
        }
        DefaultMQPushConsumer picky = consumer();
        picky.subscribe(topic, MessageSelector.bySql("(TAGS IN ('even') AND size BETWEEN 3 AND 7) OR size > 8"));
        picky.start();
        expect(inbox, List.of("m4", "m6", "m9"));
    }

    public void malformedSqlIsRefused() throws Exception {
        open();
        DefaultMQPushConsumer picky = consumer();
        picky.subscribe(topic, MessageSelector.bySql("size >"));
        equal(23, refused(MQClientException.class, () -> { picky.start(); return null; }).getResponseCode());
    }

    public void broadcast() throws Exception {
        open();
        List<Queue<MessageExt>> inboxes = List.of(inbox, new ConcurrentLinkedQueue<>());
        for (Queue<MessageExt> each : inboxes) {
            DefaultMQPushConsumer member = consumer();
            // The enum is in another package in 4.9.
            member.setMessageModel(Enum.valueOf(member.getMessageModel().getDeclaringClass(), "BROADCASTING"));
            member.registerMessageListener(into(each));
            member.start();
        }
        send(numbered("m", 8));
        for (Queue<MessageExt> each : inboxes) expect(each, numbered("m", 8));
    }

    public void groupResumesFromItsStoredOffsets() throws Exception {
        send(numbered("old", 8));
        List<MessageQueue> queues = queues(topic);
        DefaultMQPushConsumer first = consumer();
        first.start();
        expect(inbox, numbered("old", 8));
        var stored = new RemoteBrokerOffsetStore(first.getDefaultMQPushConsumerImpl().getmQClientFactory(), group);
        for (MessageQueue queue : queues) {
            await("a stored offset", () ->
                stored.readOffset(queue, ReadOffsetType.READ_FROM_STORE) == producer.maxOffset(queue));
        }
        first.shutdown();
        inbox.clear();
        send(numbered("new", 8));
        consume(numbered("new", 8));
    }

    public void lookUpByTime() throws Exception {
        MessageQueue queue = open().get(0);
        for (String body : numbered("old", 3)) producer.send(message(body), queue);
        long between = now() + 20;
        await("the clock to move on", () -> now() > between);
        for (String body : numbered("new", 2)) producer.send(message(body), queue);
        await("all five", () -> producer.maxOffset(queue) == 5);
        equal(0L, producer.minOffset(queue));
        equal(0L, producer.searchOffset(queue, 1));
        equal(3L, producer.searchOffset(queue, between));
    }

    public void litePullPollsAndSeeks() throws Exception {
        MessageQueue queue = open().get(0);
        for (String body : numbered("m", 6)) producer.send(new Message(topic, "wanted", body.getBytes()), queue);
        DefaultLitePullConsumer lite = configured(new DefaultLitePullConsumer(group));
        lite.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        lite.setPullThreadNums(4);
        lite.subscribe(topic, "wanted");
        lite.start();
        await("6 messages", () -> inbox.addAll(lite.poll(100)) && inbox.size() >= 6);
        equal(numbered("m", 6), texts(inbox));
        inbox.clear();
        lite.seek(queue, 4);
        await("2 messages again", () -> inbox.addAll(lite.poll(100)) && inbox.size() >= 2);
        equal(List.of("m4", "m5"), texts(inbox));
    }

    public void pullWaitsForAMessageAndReportsItsPlace() throws Exception {
        MessageQueue queue = open().get(0);
        DefaultMQPullConsumer reader = puller();
        equal(PullStatus.NO_NEW_MSG, reader.pull(queue, "*", 0, 32).getPullStatus());
        FutureTask<PullResult> held = new FutureTask<>(() -> reader.pullBlockIfNotFound(queue, "*", 0, 32));
        new Thread(held).start();
        refused(TimeoutException.class, () -> held.get(1, TimeUnit.SECONDS));
        producer.send(new Message(topic, "red", "woken".getBytes()), queue);
        PullResult found = held.get();
        equal(List.of("woken"), texts(found.getMsgFoundList()));
        equal(List.of(1L, 0L, 1L), List.of(found.getNextBeginOffset(), found.getMinOffset(), found.getMaxOffset()));
        PullResult unmatched = reader.pull(queue, "blue", 0, 32);
        equal(PullStatus.NO_MATCHED_MSG, unmatched.getPullStatus());
        equal(1L, unmatched.getNextBeginOffset());
        equal(PullStatus.OFFSET_ILLEGAL, reader.pull(queue, "*", 99, 32).getPullStatus());
    }

    public void lookUpByIdAndKey() throws Exception {
        open();
        SendResult sent = producer.send(new Message(topic, "tag", "order-1 customer-2", "wanted".getBytes()));
        producer.send(new Message(topic, "tag", "order-3", "other".getBytes()));
        equal("wanted", text(producer.viewMessage(topic, sent.getOffsetMsgId())));
        await("the unique key", () -> text(producer.viewMessage(topic, sent.getMsgId())).equals("wanted"));
        List<MessageExt> found = producer.queryMessage(topic, "customer-2", 8, 0, Long.MAX_VALUE).getMessageList();
        equal(List.of("wanted"), texts(found));
        refused(MQClientException.class, () -> producer.queryMessage(topic, "order-4", 8, 0, Long.MAX_VALUE));
    }

    private DefaultMQPullConsumer puller() throws Exception {
        DefaultMQPullConsumer reader = configured(new DefaultMQPullConsumer("r" + topic));
        reader.setConsumerPullTimeoutMillis(60_000);
        reader.start();
        return reader;
    }
}
