"""Messages: what one is, the formats that it may be in, and the cache of those in memory."""
