"""The wire protocols: each pairs a wire format with the handlers that map it onto the broker's core."""
