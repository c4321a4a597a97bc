import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.common.message.*;

/** Two members of a group with different tags, where Apache's broker skips messages. */
public class FilterChange extends Scenario {
    FilterChange() throws Exception {}

    public static void main(String[] names) throws Exception {
        run(FilterChange.class, names);
    }

    public void rollingChange() throws Exception {
        open();
        DefaultMQPushConsumer old = member("a", inbox);
        sendTagged("a", List.of("first"));
        expect(inbox, List.of("first"));
        inbox.clear();

        Queue<MessageExt> newInbox = new ConcurrentLinkedQueue<>();
        member("b", newInbox);
        sendTagged("b", numbered("b", 50));
        sendTagged("a", numbered("a", 50));
        expect(inbox, numbered("a", 50));
        equal(List.of(), texts(newInbox));
        old.shutdown();
        expect(newInbox, numbered("b", 50));
    }

    DefaultMQPushConsumer member(String tag, Queue<MessageExt> inbox) throws Exception {
        DefaultMQPushConsumer member = consumer();
        member.subscribe(topic, tag);
        member.registerMessageListener(into(inbox));
        member.start();
        return member;
    }

    void sendTagged(String tag, List<String> bodies) throws Exception {
        for (String body : bodies) producer.send(new Message(topic, tag, body.getBytes()));
    }
}
