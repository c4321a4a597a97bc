"""The protocol fronts: each pairs a wire format with the handlers that map it onto the broker core."""
