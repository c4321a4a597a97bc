"""Real nodes and brokers on simulated disks, links, clocks and etcd, so that a seed decides all that happens."""
