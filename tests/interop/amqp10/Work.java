import java.util.*;
import org.apache.qpid.protonj2.client.*;
import org.apache.qpid.protonj2.client.exceptions.ClientException;

/** Puts Qpid's ProtonJ2 client to work, and prints what it saw. */
public class Work {
    public static void main(String[] arguments) throws Exception {
        var options = new ConnectionOptions().user("guest").password("guest").maxFrameSize(4096);
        try (var client = Client.create();
                var connection = client.connect(arguments[0], Integer.parseInt(arguments[1]), options)) {
            var sender = connection.openSender("java.q");
            var trackers = new ArrayList<Tracker>();
            for (int number = 0; number < 3000; number++) trackers.add(sender.send(Message.create(number).durable(true)));
            for (var tracker : trackers) tracker.awaitAccepted();
            try (var receiver = connection.openReceiver("/queues/java.q")) {
                int count = 0;
                while (count < 3000 && receiver.receive().message().body().equals(count)) count++;
                System.out.println("in order: " + count);
            }

            for (var body : List.of("a", "b")) sender.send(Message.create(body)).awaitAccepted();
            var manual = connection.openReceiver("java.q", new ReceiverOptions().creditWindow(0).autoAccept(false));
            System.out.print("outcomes:");
            show(manual).release();
            show(manual).modified(true, false);
            show(manual).reject("test:no", "not wanted");
            show(manual).accept();
            manual.addCredit(5).drain().get();
            System.out.println(", then " + manual.queuedDeliveries() + " left");

            // The receiver has room for 16 frames, so the broker must wait for its window in mid-message.
            var large = new byte[1_000_000];
            new Random(1).nextBytes(large);
            sender.send(Message.create(large)).awaitAccepted();
            var streams = connection.openStreamReceiver("java.q", new StreamReceiverOptions().readBufferSize(65536));
            System.out.println("large: " + Arrays.equals(large, streams.receive().message().body().readAllBytes()));

            var dynamic = connection.openDynamicReceiver();
            connection.send(Message.create("reply").to(dynamic.address())).awaitAccepted();
            System.out.println("dynamic: " + dynamic.receive().message().body());

            try {
                connection.openSession().beginTransaction();
            } catch (ClientException refusal) {
                System.out.println("refused: " + refusal.getMessage().contains("transactions"));
            }
        }
    }

    static Delivery show(Receiver receiver) throws ClientException {
        var delivery = receiver.addCredit(1).receive();
        System.out.print(" " + delivery.message().body() + delivery.message().deliveryCount());
        return delivery;
    }
}
