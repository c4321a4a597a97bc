"""Holds qmesh's table of fields, and its enums, against the Python SDK's descriptors."""

from enum import IntEnum

from google.protobuf.descriptor import FieldDescriptor
from rocketmq.grpc_protocol import definition_pb2, service_pb2

from qmesh.protocols.grpc.wire import codes
from qmesh.protocols.grpc.wire.schema import CLASSES

ALIKE = [
    (FieldDescriptor.TYPE_INT32, FieldDescriptor.TYPE_ENUM),
    (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_MESSAGE),
]


def compare(ours, theirs):
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        assert (field.number, field.is_repeated) == (other.number, other.is_repeated), field.full_name
        assert field.type == other.type or (field.type, other.type) in ALIKE, field.full_name
        if field.message_type:
            compare(field.message_type, other.message_type)


for name in CLASSES.keys() - {"StatusResponse"}:
    if name.endswith(("Request", "Response", "Command")):
        compare(CLASSES[name].DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)
for name, enum in vars(codes).items():
    if isinstance(enum, type) and enum in IntEnum.__subclasses__():
        assert {each.name: each.value for each in enum}.items() <= dict(getattr(definition_pb2, name).items()).items()
