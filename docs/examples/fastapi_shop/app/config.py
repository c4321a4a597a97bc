import os

BUS_URL = os.environ.get("BUS_URL", "rocketmq://localhost:9876")
DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///shop.db")
