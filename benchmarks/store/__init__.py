"""What a backlog costs a real broker, and what a full disk does to it."""
