import java.util.ArrayList;
import java.util.List;
import javax.jms.Connection;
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

/** Works through JMS with Qpid's 0-x client, and prints what it sees, one `name=value` a line. */
public class QpidJms {
    private static final long PATIENCE_MS = 30_000;

    public static void main(String[] arguments) throws Exception {
        String url = "amqp://guest:guest@client/?brokerlist='tcp://127.0.0.1:" + arguments[0] + "'";
        AMQConnection connection = new AMQConnection(url);
        AMQConnection other = new AMQConnection(url);
        try {
            System.out.println("version=" + connection.getProtocolVersion());
            connection.start();
            queue(connection, arguments[1] + ".queue");
            transaction(connection, arguments[1] + ".transaction");
            recover(connection, arguments[1] + ".recover");
            topic(connection, other, arguments[1] + ".topic");
            request(connection, arguments[1] + ".request");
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
