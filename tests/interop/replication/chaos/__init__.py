"""Real nodes and etcd go through random faults under stock clients, whose histories are then checked."""
