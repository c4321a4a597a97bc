import java.lang.reflect.Field;
import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.tools.command.MQAdminStartup;

/**
 * Runs one mqadmin command for each line of input, which saves starting a JVM for each. Two more commands give them a
 * consumer to look at: `consume TOPIC GROUP` starts one, and `consumed` prints the bodies that it has had.
 */
public class MqAdmin {
    public static void main(String[] none) {
        Queue<MessageExt> inbox = new ConcurrentLinkedQueue<>();
        ScheduledExecutorService timer = Executors.newSingleThreadScheduledExecutor();
        Scenario.serve(words -> {
            switch (words[0]) {
                case "consume" -> {
                    DefaultMQPushConsumer consumer = Scenario.configured(new DefaultMQPushConsumer(words[2]));
                    consumer.subscribe(words[1], "*");
                    consumer.registerMessageListener(Scenario.into(inbox));
                    consumer.start();
                    // By itself it would first store its offsets after 10 s.
                    timer.scheduleWithFixedDelay(
                        consumer.getDefaultMQPushConsumerImpl()::persistConsumerOffset, 0, 200, TimeUnit.MILLISECONDS);
                }
                case "consumed" -> Scenario.texts(inbox).forEach(System.out::println);
                default -> runAfresh(words);
            }
        });
    }

    /** Some of the command objects that mqadmin keeps in a static list work only once. */
    static void runAfresh(String[] words) throws Exception {
        for (Field field : MQAdminStartup.class.getDeclaredFields()) {
            field.setAccessible(true);
            if (field.get(null) instanceof List<?> commands) commands.clear();
        }
        MQAdminStartup.main(words);
    }
}
