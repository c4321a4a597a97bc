"""The package's plugins. Each `"MODULE:NAME"` is imported only when it is used."""

from qmesh.plugin import ExchangeType, HttpRoutes, Listener, Setting, values
from qmesh_lines.passwords import FolderCheckerFactory

listener = Listener(
    "lines",
    "qmesh_lines.protocol:make_service",
    "Where clients of the line protocol connect.",
    [Setting("lines_bytes_max", 65536, values.size, "The longest line.")],
)
round_robin = ExchangeType("x-round-robin", "qmesh_lines.exchange:RoundRobin")
routes = HttpRoutes("lines", "qmesh_lines.web:routes")
checker = FolderCheckerFactory()
