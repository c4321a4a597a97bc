"""`twistd -ny lines.tac` runs a broker with the line protocol, beside a twisted.web site that says where it is."""

import os

from twisted.application import service, strports
from twisted.web import resource, server

import qmesh_lines
from qmesh import BrokerInstance

application = service.Application("lines")

broker = BrokerInstance(plugins=[qmesh_lines.listener, qmesh_lines.round_robin], data="memory", lines=0, amqp=0)
broker.setServiceParent(application)


class Where(resource.Resource):
    isLeaf = True

    def render_GET(self, request):
        request.setHeader("Content-Type", "text/plain")
        return broker.addresses("lines")[0].authority.encode()


port = os.environ.get("PORT", "8080")
strports.service(f"tcp:{port}:interface=127.0.0.1", server.Site(Where())).setServiceParent(application)
