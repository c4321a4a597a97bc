"""How a protocol reaches the core: a user's session in a virtual host, with its consumers and transactions."""
