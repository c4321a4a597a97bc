"""What queues and topics run on: the clocks, the durable timers, the resource alarm and the counters."""
