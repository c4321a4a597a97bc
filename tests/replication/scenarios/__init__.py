"""The faults that have cost other replicated systems data or uptime, one by one, with the default timings."""
