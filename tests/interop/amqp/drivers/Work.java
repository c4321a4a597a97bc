import com.rabbitmq.client.*;
import java.io.IOException;
import java.util.concurrent.*;

/** RabbitMQ's Java client at work: prints one line for each thing it saw. */
public class Work {
    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(arguments[0]);
        try (Connection connection = factory.newConnection()) {
            workQueue(connection.createChannel());
            returned(connection.createChannel());
            transaction(connection.createChannel());
            call(connection.createChannel(), connection.createChannel());
            refused(connection.createChannel());
        }
    }

    static void workQueue(Channel channel) throws Exception {
        channel.queueDeclare("java.work", true, false, false, null);
        channel.confirmSelect();
        for (int n = 0; n < 1000; n++) {
            channel.basicPublish("", "java.work", MessageProperties.PERSISTENT_TEXT_PLAIN, ("" + n).getBytes());
        }
        channel.waitForConfirmsOrDie();
        BlockingQueue<Delivery> deliveries = new LinkedBlockingQueue<>();
        channel.basicQos(50);
        channel.basicConsume("java.work", false, (tag, delivery) -> deliveries.add(delivery), tag -> {});
        int inOrder = 0;
        for (int n = 0; n < 1000; n++) {
            Delivery delivery = deliveries.take();
            if (new String(delivery.getBody()).equals("" + n)) inOrder++;
            channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
        }
        System.out.println("in order: " + inOrder);
    }

    static void returned(Channel channel) throws Exception {
        CompletableFuture<Return> returned = new CompletableFuture<>();
        channel.addReturnListener(returned::complete);
        channel.basicPublish("amq.direct", "nowhere", true, null, "lost".getBytes());
        System.out.println("returned: " + returned.get().getReplyCode() + " " + new String(returned.get().getBody()));
    }

    static void transaction(Channel channel) throws Exception {
        String queue = channel.queueDeclare().getQueue();
        channel.txSelect();
        channel.basicPublish("", queue, null, "rolled back".getBytes());
        channel.txRollback();
        channel.basicPublish("", queue, null, "committed".getBytes());
        channel.txCommit();
        GetResponse got = channel.basicGet(queue, true);
        System.out.println("transaction: " + new String(got.getBody()) + ", " + got.getMessageCount() + " more");
    }

    /** RpcClient replies by direct reply-to. */
    static void call(Channel server, Channel client) throws Exception {
        String queue = server.queueDeclare().getQueue();
        server.basicConsume(queue, true, (tag, request) -> {
            byte[] reply = new String(request.getBody()).toUpperCase().getBytes();
            server.basicPublish("", request.getProperties().getReplyTo(), request.getProperties(), reply);
        }, tag -> {});
        RpcClient rpc = new RpcClient(new RpcClientParams().channel(client).exchange("").routingKey(queue));
        System.out.println("reply: " + rpc.stringCall("hello"));
    }

    static void refused(Channel channel) {
        try {
            channel.exchangeDeclare("amq.mine", "direct");
        } catch (IOException refusal) {
            AMQP.Channel.Close close = (AMQP.Channel.Close) channel.getCloseReason().getReason();
            System.out.println("refused: " + close.getReplyCode());
        }
    }
}
