import java.util.Map;
import org.apache.qpid.server.SystemLauncher;

/** Runs Qpid Broker-J on the configuration at a URL. */
public class QpidBroker {
    public static void main(String[] arguments) throws Exception {
        new SystemLauncher().startup(Map.of("type", "Memory", "initialConfigurationLocation", arguments[0]));
        Thread.currentThread().join();
    }
}
