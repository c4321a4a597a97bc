from twisted.application.service import ServiceMaker

worker = ServiceMaker("qmesh worker", "qmesh.events.tap", "Run the handlers of a qmesh event bus.", "qmesh-worker")
