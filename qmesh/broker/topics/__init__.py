"""Topics: streams that keep their messages, which groups read by offset."""
