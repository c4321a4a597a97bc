"""RocketMQ's remoting protocol: `wire` holds the formats, `remoting` the pipeline, `server` the broker's listener."""
