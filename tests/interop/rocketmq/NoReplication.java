import org.apache.rocketmq.store.ha.DefaultHAService;

/** Apache's replication port has no setting for its address and opens on every interface. This leaves it closed. */
public class NoReplication extends DefaultHAService {
    @Override
    public void start() {}
}
