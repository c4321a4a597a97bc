import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.exception.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.client.trace.*;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.protocol.admin.*;
import org.apache.rocketmq.remoting.protocol.body.*;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Traces, and what rocketmq-exporter and the dashboard ask. Each public method is a scenario. */
public class Operating extends Scenario {
    /** The exporter drops all of a broker's figures unless it can parse each of these. */
    static final String WHOLE_NUMBERS = """
        bootTimestamp brokerVersion commitLogMaxOffset commitLogMinOffset dispatchBehindBytes dispatchMaxBuffer
        earliestMessageTimeStamp getMessageEntireTimeMax msgGetTotalTodayMorning msgGetTotalTodayNow
        msgGetTotalYesterdayMorning msgPutTotalTodayMorning msgPutTotalTodayNow msgPutTotalYesterdayMorning
        pageCacheLockTimeMills pullThreadPoolQueueCapacity pullThreadPoolQueueHeadWaitTimeMills pullThreadPoolQueueSize
        putMessageEntireTimeMax putMessageSizeTotal putMessageTimesTotal queryThreadPoolQueueCapacity
        queryThreadPoolQueueHeadWaitTimeMills queryThreadPoolQueueSize remainTransientStoreBufferNumbs
        sendThreadPoolQueueCapacity sendThreadPoolQueueHeadWaitTimeMills sendThreadPoolQueueSize
        startAcceptSendRequestTimeStamp""";
    static final String DECIMALS = """
        commitLogDiskRatio consumeQueueDiskRatio putMessageAverageSize remainHowManyDataToFlush
        putTps getFoundTps getMissTps getTotalTps getTransferredTps""";

    final DefaultMQAdminExt admin = configured(new DefaultMQAdminExt(60_000));
    final long began = now();
    final MessageQueue queue = open().get(0);
    final String broker;

    Operating() throws Exception {
        admin.start();
        broker = admin.examineTopicRouteInfo(topic).getBrokerDatas().get(0).selectBrokerAddr();
    }

    public static void main(String[] names) throws Exception {
        run(Operating.class, names);
    }

    public void tracesOfSendingAndConsuming() throws Exception {
        DefaultMQPushConsumer consumer = configured(new DefaultMQPushConsumer(group, true, null));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.subscribe(topic, "*");
        consumer.registerMessageListener(into(inbox));
        consumer.start();
        String id = started(new DefaultMQProducer("traced" + topic, true, null)).send(message("x")).getMsgId();
        Set<String> records = new TreeSet<>();
        await("three records", () -> {
            for (MessageExt found : admin.queryMessage("RMQ_SYS_TRACE_TOPIC", id, 64, 0, Long.MAX_VALUE).getMessageList()) {
                for (TraceContext each : TraceDataEncoder.decoderFromTraceDataString(text(found))) {
                    if (each.getTraceBeans().get(0).getMsgId().equals(id)) records.add(each.getTraceType().name());
                }
            }
            return records.equals(Set.of("Pub", "SubBefore", "SubAfter"));
        });
        equal("DefaultRegion true", inbox.peek().getProperty("MSG_REGION") + " " + inbox.peek().getProperty("TRACE_ON"));
    }

    public void runtimeStatistics() throws Exception {
        await("the first rates", () -> !admin.fetchBrokerRuntimeStats(broker).getTable().get("putTps").isBlank());
        Map<String, String> table = admin.fetchBrokerRuntimeStats(broker).getTable();
        for (String name : WHOLE_NUMBERS.split("\\s+")) Long.parseLong(table.get(name));
        for (String name : DECIMALS.split("\\s+")) Double.parseDouble(table.get(name).split(" ")[0]);
        check(table.containsKey("putMessageDistributeTime") && table.get("runtime").contains("0 days"), "" + table);
        String size = "[\\d.]+ \\w*B", capacity = table.get("commitLogDirCapacity");
        check(capacity.matches("Total : " + size + ", Free : " + size + "\\."), capacity);
        java.io.File disk = new java.io.File(System.getProperty("user.home"));
        double used = 1 - (double) disk.getUsableSpace() / disk.getTotalSpace();
        double withoutReserved = 1 - (double) disk.getFreeSpace() / disk.getTotalSpace();
        double shown = Double.parseDouble(table.get("commitLogDiskRatio"));
        check(withoutReserved - 0.05 < shown && shown < used + 0.05, shown + " of the disk, which has " + used);
    }

    public void statisticsOfATopicAndAGroup() throws Exception {
        DefaultMQPushConsumer consumer = consumeThree();
        consumer.sendMessageBack(inbox.peek(), -1, queue.getBrokerName());
        String pair = topic + "@" + group;
        await("the puts", () -> minute("TOPIC_PUT_NUMS", topic).getSum() == 4);
        await("the gets", () -> minute("GROUP_GET_NUMS", pair).getSum() == 4);
        await("the send-back", () -> minute("SNDBCK_PUT_NUMS", pair).getSum() == 1);
        for (BrokerStatsItem each : List.of(minute("TOPIC_PUT_SIZE", topic), minute("GROUP_GET_SIZE", pair))) {
            check(each.getSum() > 400 && each.getSum() < 4000 && each.getTps() > 0, each.getSum() + " bytes");
        }
        for (String name : List.of("BROKER_PUT_NUMS", "BROKER_GET_NUMS")) {
            await(name, () -> minute(name, "DefaultCluster").getSum() >= 4);
        }
        check(admin.examineConsumeStats(group, topic).getConsumeTps() > 0, "the group has no rate");
        equal(1, refused(MQClientException.class, () -> minute("TOPIC_PUT_NUMS", "none")).getResponseCode());
    }

    public void aGroupsProgressAndSubscription() throws Exception {
        DefaultMQPushConsumer consumer = consumeThree();
        equal("*", admin.querySubscription(group, topic).getSubString());
        equal(3L, admin.getConsumeStatus(topic, group, null).get(consumer.buildMQClientId()).get(queue));
        equal(Map.of(), admin.getConsumeStatus(topic, group, "nobody"));
        consumer.shutdown();
        producer.send(message("unread"), queue);
        await("the span of the unread message", () -> span().getDelayTime() > 0);
        QueueTimeSpan span = span();
        long first = span.getMinTimeStamp(), consumed = span.getConsumeTimeStamp(), last = span.getMaxTimeStamp();
        check(began <= first && first <= consumed && consumed < last && last <= now(), first + " " + consumed + " " + last);
        ConsumeStatsList all = admin.fetchConsumeStatsInBroker(broker, false, 60_000);
        List<ConsumeStats> ofGroup = all.getConsumeStatsList().stream().flatMap(each -> each.getOrDefault(group, List.of()).stream()).toList();
        equal(1L, ofGroup.stream().mapToLong(ConsumeStats::computeTotalDiff).sum());
        equal(broker, all.getBrokerAddr());
        check(all.getTotalDiff() >= 1, "the total lag is " + all.getTotalDiff());
    }

    public void aClonedGroupGoesOnFromTheSameOffsets() throws Exception {
        consumeThree().shutdown();
        admin.cloneGroupOffset(group, "copy" + group, topic, true);
        producer.send(message("new"), queue);
        inbox.clear();
        DefaultMQPushConsumer copy = consumer();
        copy.setConsumerGroup("copy" + group);
        copy.start();
        expect(inbox, List.of("new"));
    }

    public void theBrokersSettingsAndProducers() throws Exception {
        Properties config = admin.getBrokerConfig(broker);
        equal(queue.getBrokerName(), config.getProperty("brokerName"));
        equal(broker, config.getProperty("brokerIP1") + ":" + config.getProperty("listenPort"));
        equal("3000 15", config.getProperty("transactionCheckInterval") + " " + config.getProperty("transactionCheckMax"));
        producer.getDefaultMQProducerImpl().getMqClientFactory().sendHeartbeatToAllBrokerWithLock();
        await("the producer", () -> admin.getAllProducerInfo(broker).getData().containsKey("p" + topic));
        ProducerInfo info = admin.getAllProducerInfo(broker).getData().get("p" + topic).get(0);
        equal(producer.buildMQClientId() + " JAVA", info.getClientId() + " " + info.getLanguage());
        check(info.getRemoteIP().contains("127.0.0.1:"), info.getRemoteIP());
        check(began - 10 <= info.getLastUpdateTimestamp() && info.getLastUpdateTimestamp() <= now() + 10, "" + info);
    }

    public void severalTopicsAtOnce() throws Exception {
        TopicConfig first = new TopicConfig("a" + topic, 2, 2), second = new TopicConfig("b" + topic, 3, 3);
        second.setAttributes(new HashMap<>(Map.of("+message.type", "FIFO")));
        admin.createAndUpdateTopicConfigList(broker, List.of(first, second));
        check(admin.cleanUnusedTopicByAddr(broker), "the cleaning failed");
        equal(List.of(2, 3), List.of(queues("a" + topic).size(), queues("b" + topic).size()));
        equal(Map.of("message.type", "FIFO"), admin.examineTopicConfig(broker, "b" + topic).getAttributes());
    }

    /** Returns a running member that has had three messages of `queue`, and has stored that offset. */
    DefaultMQPushConsumer consumeThree() throws Exception {
        for (String body : numbered("m", 3)) producer.send(message(body), queue);
        DefaultMQPushConsumer consumer = consumer();
        consumer.start();
        expect(inbox, numbered("m", 3));
        await("the stored offsets", () -> {
            consumer.getDefaultMQPushConsumerImpl().persistConsumerOffset();
            ConsumeStats stats = admin.examineConsumeStats(group, topic);
            return stats.getOffsetTable().get(queue).getConsumerOffset() == 3 && stats.computeTotalDiff() == 0;
        });
        return consumer;
    }

    BrokerStatsItem minute(String name, String key) throws Exception {
        return admin.viewBrokerStatsData(broker, name, key).getStatsMinute();
    }

    QueueTimeSpan span() throws Exception {
        return admin.queryConsumeTimeSpan(topic, group).stream().filter(each -> each.getMessageQueue().equals(queue)).findAny().get();
    }
}
