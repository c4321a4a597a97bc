import java.util.ArrayList;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.stream.IntStream;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.JMSException;
import javax.jms.MapMessage;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TextMessage;
import javax.jms.Topic;
import org.apache.qpid.client.AMQConnection;

/** `PORT PREFIX STEP...` works through JMS with Qpid's 0-x client, and prints one `name=value` a line. */
public class QpidJms {
    private static final long PATIENCE_MS = 30_000;
    private static final String KEPT = "kept; {create: always, node: {durable: true}}";

    public static void main(String[] arguments) throws Exception {
        String url = "amqp://guest:guest@client/?brokerlist='tcp://127.0.0.1:" + arguments[0] + "'";
        AMQConnection connection = new AMQConnection(url);
        AMQConnection other = new AMQConnection(url);
        try {
            System.out.println("version=" + connection.getProtocolVersion());
            connection.start();
            for (String step : List.of(arguments).subList(2, arguments.length)) {
                String name = arguments[1] + "." + step;
                switch (step) {
                    case "queue" -> queue(connection, name);
                    case "transaction" -> transaction(connection, name);
                    case "recover" -> recover(connection, name);
                    case "topic" -> topic(connection, other, name);
                    case "request" -> request(connection, name);
                    case "flood" -> flood(connection, name);
                    case "browse" -> browse(connection, name);
                    case "select" -> select(connection, name);
                    case "durable" -> durable(connection, name);
                    case "refusals" -> refusals(connection);
                    case "leave" -> leave(connection, arguments[1]);
                    case "identify" -> System.out.println("identify=" + leave(connection, arguments[1]));
                    case "collect" -> collect(connection);
                    default -> throw new IllegalArgumentException(step);
                }
            }
        } finally {
            other.close();
            connection.close();
        }
    }

    private static void queue(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Queue queue = session.createQueue(name + "; {create: always}");
        MessageConsumer consumer = session.createConsumer(queue);
        MapMessage map = session.createMapMessage();
        map.setBytes("large", new byte[300_000]);
        map.setShortProperty("width", (short) 7);
        session.createProducer(queue).send(map);
        MapMessage got = (MapMessage) consumer.receive(PATIENCE_MS);
        Object width = got.getObjectProperty("width");
        System.out.println("queue=" + got.getBytes("large").length + " " + width.getClass().getSimpleName());
        session.close();
    }

    private static void transaction(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
        Queue queue = session.createQueue(name + "; {create: always}");
        MessageConsumer consumer = session.createConsumer(queue);
        send(session, session.createProducer(queue), "dropped");
        session.rollback();
        send(session, session.createProducer(queue), "a", "b");
        session.commit();
        List<String> first = receive(consumer, 2);
        session.rollback();
        System.out.println("transaction=" + first + receive(consumer, 2));
        session.commit();
        session.close();
    }

    private static void recover(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(false, Session.CLIENT_ACKNOWLEDGE);
        Queue queue = session.createQueue(name + "; {create: always}");
        MessageConsumer consumer = session.createConsumer(queue);
        send(session, session.createProducer(queue), "a", "b");
        consumer.receive(PATIENCE_MS).acknowledge();
        List<String> first = receive(consumer, 1);
        session.recover();
        System.out.println("recover=" + first + receive(consumer, 1));
        session.close();
    }

    private static void topic(Connection connection, Connection other, String name) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Topic topic = session.createTopic("amq.topic/" + name);
        MessageConsumer everything = session.createConsumer(topic);
        MessageConsumer noLocal = session.createConsumer(topic, null, true);
        send(session, session.createProducer(topic), "own");
        List<String> heard = receive(everything, 1);
        Session theirs = other.createSession(false, Session.AUTO_ACKNOWLEDGE);
        send(theirs, theirs.createProducer(topic), "foreign");
        heard.addAll(receive(everything, 1));
        System.out.println("topic=" + heard + receive(noLocal, 1));
        session.close();
    }

    private static void request(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Queue requests = session.createQueue(name + "; {create: always}");
        Queue replies = session.createTemporaryQueue();
        MessageConsumer server = session.createConsumer(requests);
        MessageConsumer client = session.createConsumer(replies);
        Message question = session.createTextMessage("question");
        question.setJMSReplyTo(replies);
        session.createProducer(requests).send(question);
        send(session, session.createProducer(server.receive(PATIENCE_MS).getJMSReplyTo()), "answer");
        System.out.println("request=" + receive(client, 1));
        session.close();
    }

    /** Many times the prefetch, so that the window has to reopen. */
    private static void flood(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Queue queue = session.createQueue(name + "; {create: always}");
        List<String> texts = IntStream.range(0, 1500).mapToObj(Integer::toString).toList();
        MessageConsumer consumer = session.createConsumer(queue);
        MessageProducer producer = session.createProducer(queue);
        producer.setDeliveryMode(DeliveryMode.NON_PERSISTENT);
        send(session, producer, texts.toArray(String[]::new));
        System.out.println("flood=" + receive(consumer, texts.size()).equals(texts) + " " + consumer.receiveNoWait());
        session.close();
    }

    private static void browse(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Queue queue = session.createQueue(name + "; {create: always}");
        send(session, session.createProducer(queue), "a", "b");
        List<String> seen = new ArrayList<>();
        Enumeration<?> messages = session.createBrowser(queue).getEnumeration();
        for (Object message : Collections.list(messages)) {
            seen.add(((TextMessage) message).getText());
        }
        System.out.println("browse=" + seen + receive(session.createConsumer(queue), 2));
        session.close();
    }

    /** The client looks at each message, and acquires those that its selector wants. */
    private static void select(Connection connection, String name) throws JMSException {
        Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
        Queue queue = session.createQueue(name + "; {create: always}");
        MessageProducer producer = session.createProducer(queue);
        for (int number = 0; number < 4; number++) {
            Message message = session.createTextMessage("n" + number);
            message.setBooleanProperty("odd", number % 2 == 1);
            producer.send(message);
        }
        session.commit();
        MessageConsumer odd = session.createConsumer(queue, "odd");
        List<String> first = receive(odd, 2);
        session.rollback();
        List<String> second = receive(odd, 2);
        session.commit();
        odd.close();
        System.out.println("select=" + first + second + receive(session.createConsumer(queue), 2));
        session.close();
    }

    private static void durable(Connection connection, String name) throws JMSException {
        Session away = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        away.createDurableSubscriber(away.createTopic("amq.topic/" + name), name);
        away.close();
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Topic topic = session.createTopic("amq.topic/" + name);
        send(session, session.createProducer(topic), "meanwhile");
        MessageConsumer subscriber = session.createDurableSubscriber(topic, name);
        System.out.println("durable=" + receive(subscriber, 1));
        subscriber.close();
        session.unsubscribe(name);
        session.close();
    }

    private static void refusals(Connection connection) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        try {
            session.createProducer(session.createQueue("qmf.default.direct/broker"));
        } catch (JMSException error) {
            System.out.println("refusals=" + error.getMessage().contains("does not implement QMF"));
        }
    }

    private static String leave(Connection connection, String text) throws JMSException {
        Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
        Message message = session.createTextMessage(text);
        message.setIntProperty("number", 7);
        message.setJMSCorrelationID("order");
        session.createProducer(session.createQueue(KEPT)).send(message, DeliveryMode.PERSISTENT, 6, 0);
        session.commit();
        session.close();
        return message.getJMSMessageID();
    }

    private static void collect(Connection connection) throws JMSException {
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        TextMessage got = (TextMessage) session.createConsumer(session.createQueue(KEPT)).receive(PATIENCE_MS);
        String properties = got.getObjectProperty("number") + " " + got.getJMSCorrelationID() + " " + got.getJMSPriority();
        boolean isRecent = Math.abs(got.getJMSTimestamp() - System.currentTimeMillis()) < 3_600_000;
        System.out.println("collect=" + got.getText() + " " + properties + " " + isRecent);
        session.close();
    }

    private static void send(Session session, MessageProducer producer, String... texts) throws JMSException {
        for (String text : texts) {
            producer.send(session.createTextMessage(text));
        }
    }

    private static List<String> receive(MessageConsumer consumer, int count) throws JMSException {
        List<String> texts = new ArrayList<>();
        while (texts.size() < count) {
            TextMessage message = (TextMessage) consumer.receive(PATIENCE_MS);
            texts.add(message.getText() + (message.getJMSRedelivered() ? " again" : ""));
        }
        return texts;
    }
}
