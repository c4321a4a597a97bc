"""The qmesh servers, for twistd and twist."""

from twisted.application.service import ServiceMaker

all_in_one = ServiceMaker("qmesh", "qmesh.cli.twistd.ALL_IN_ONE", "A message broker with its name server.", "qmesh")
broker = ServiceMaker("qmesh broker", "qmesh.cli.twistd.BROKER", "A message broker of a cluster.", "qmesh-broker")
name_server = ServiceMaker(
    "qmesh name server", "qmesh.cli.twistd.NAME_SERVER", "A name server of a cluster.", "qmesh-nameserver"
)
