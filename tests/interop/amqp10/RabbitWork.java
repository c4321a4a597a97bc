import com.rabbitmq.client.amqp.*;
import com.rabbitmq.client.amqp.impl.AmqpEnvironmentBuilder;
import java.util.Map;
import java.util.concurrent.CompletableFuture;

/** Drives RabbitMQ's AMQP 1.0 client, and prints what it saw. Arguments: HOST PORT. */
public class RabbitWork {
    public static void main(String[] args) throws Exception {
        try (Environment environment = new AmqpEnvironmentBuilder().build()) {
            Connection connection = environment.connectionBuilder().host(args[0]).port(Integer.parseInt(args[1])).build();
            Management management = connection.management();
            management.exchange("java.x").type(Management.ExchangeType.HEADERS).declare();
            management.queue("java.dead").declare();
            Management.QueueInfo info = management.queue("java.work").type(Management.QueueType.QUORUM)
                .deadLetterExchange("").deadLetterRoutingKey("java.dead").declare();
            System.out.println("declared: " + info.name() + " " + info.type() + " " + info.members().size());

            management.binding().sourceExchange("java.x").destinationQueue("java.work").key("").argument("n", 1).bind();
            Publisher publisher = connection.publisherBuilder().exchange("java.x").build();
            System.out.println("routed: " + publish(publisher));

            connection.consumerBuilder().queue("java.work").messageHandler((context, message) -> {
                if (message.hasAnnotation("x-opt-first")) context.discard(Map.of("x-opt-second", "bad"));
                else context.requeue(Map.of("x-opt-first", "busy"));
            }).build();
            CompletableFuture<String> dead = new CompletableFuture<>();
            connection.consumerBuilder().queue("java.dead").messageHandler((context, message) -> {
                context.accept();
                dead.complete(new String(message.body()) + " " + message.annotation("x-opt-first") + " "
                    + message.annotation("x-opt-second") + " " + message.annotation("x-routing-key"));
            }).build();
            System.out.println("dead letter: " + dead.get());

            management.unbind().sourceExchange("java.x").destinationQueue("java.work").key("").argument("n", 1).unbind();
            System.out.println("unbound: " + publish(publisher));

            management.queue("java.rpc").declare();
            connection.responderBuilder().requestQueue("java.rpc")
                .handler((context, request) -> context.message((new String(request.body()) + " pong").getBytes())).build();
            Requester requester = connection.requesterBuilder().requestAddress().queue("java.rpc").requester().build();
            System.out.println("reply: " + new String(requester.publish(requester.message("ping".getBytes())).get().body()));

            management.queueDelete("java.work");
            try {
                management.queueInfo("java.work");
            } catch (AmqpException error) {
                System.out.println("deleted: " + error.getClass().getSimpleName());
            }
        }
    }

    static Publisher.Status publish(Publisher publisher) throws Exception {
        CompletableFuture<Publisher.Status> status = new CompletableFuture<>();
        publisher.publish(publisher.message("job".getBytes()).property("n", 1), context -> status.complete(context.status()));
        return status.get();
    }
}
