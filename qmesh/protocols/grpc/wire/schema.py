"""The protobuf messages of `apache.rocketmq.v2`, with only the fields that qmesh reads or writes.

A field is `name:number:type`. After the type, `*` makes it repeated, and `?` has a zero or an empty string sent too.
Enums are plain integers, a map is its repeated entries, and a oneof is its fields, which are all the same on the wire.
"""

from typing import Any, Final

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

FIELDS: Final = {
    "Time": "seconds:1:int64 nanos:2:int32",  # Both a Timestamp and a Duration.
    "Status": "code:1:int32 message:2:string",
    "Resource": "resource_namespace:1:string name:2:string",
    "Broker": "name:1:string endpoints:3:bytes",  # Endpoints are only ever repeated to their sender.
    "MessageQueue": "topic:1:Resource id:2:int32 permission:3:int32 broker:4:Broker accept_message_types:5:int32*",
    "Assignment": "message_queue:1:MessageQueue",
    "FilterExpression": "type:1:int32 expression:2:string",
    # Messages
    "Digest": "type:1:int32 checksum:2:string",
    "DeadLetterQueue": "topic:1:string message_id:2:string",
    "UserProperty": "key:1:string value:2:string",
    "SystemProperties": """
        tag:1:string keys:2:string* message_id:3:string body_digest:4:Digest body_encoding:5:int32 message_type:6:int32
        born_timestamp:7:Time born_host:8:string store_timestamp:9:Time store_host:10:string delivery_timestamp:11:Time
        receipt_handle:12:string queue_id:13:int32 queue_offset:14:int64? delivery_attempt:16:int32
        message_group:17:string trace_context:18:string orphaned_transaction_recovery_duration:19:Time
        dead_letter_queue:20:DeadLetterQueue
    """,
    "Message": "topic:1:Resource user_properties:2:UserProperty* system_properties:3:SystemProperties body:4:bytes",
    # Settings
    "ExponentialBackoff": "initial:1:Time max:2:Time multiplier:3:float",
    "CustomizedBackoff": "next:1:Time*",
    "RetryPolicy": """
        max_attempts:1:int32 exponential_backoff:2:ExponentialBackoff customized_backoff:3:CustomizedBackoff
    """,
    "Publishing": "topics:1:Resource* max_body_size:2:int32 validate_message_type:3:bool",
    "SubscriptionEntry": "topic:1:Resource expression:2:FilterExpression",
    "Subscription": """
        group:1:Resource subscriptions:2:SubscriptionEntry* fifo:3:bool? receive_batch_size:4:int32
        long_polling_timeout:5:Time
    """,
    "Metric": "on:1:bool",
    "Settings": """
        client_type:1:int32 backoff_policy:3:RetryPolicy publishing:5:Publishing subscription:6:Subscription
        metric:8:Metric
    """,
    "RecoverOrphanedTransactionCommand": "message:1:Message transaction_id:2:string",
    "TelemetryCommand": """
        status:1:Status settings:2:Settings recover_orphaned_transaction_command:5:RecoverOrphanedTransactionCommand
    """,
    # Calls. Every response begins like `StatusResponse`, so that one can refuse any call.
    "StatusResponse": "status:1:Status",
    "QueryRouteRequest": "topic:1:Resource endpoints:2:bytes",
    "QueryRouteResponse": "status:1:Status message_queues:2:MessageQueue*",
    "QueryAssignmentRequest": "topic:1:Resource group:2:Resource endpoints:3:bytes",
    "QueryAssignmentResponse": "status:1:Status assignments:2:Assignment*",
    "HeartbeatRequest": "group:1:Resource client_type:2:int32",
    "NotifyClientTerminationRequest": "group:1:Resource",
    "SendMessageRequest": "messages:1:Message*",
    "SendResultEntry": """
        status:1:Status message_id:2:string transaction_id:3:string offset:4:int64 recall_handle:5:string
    """,
    "SendMessageResponse": "status:1:Status entries:2:SendResultEntry*",
    "EndTransactionRequest": "topic:1:Resource transaction_id:3:string resolution:4:int32",
    "RecallMessageRequest": "topic:1:Resource recall_handle:2:string",
    "RecallMessageResponse": "status:1:Status message_id:2:string",
    "ReceiveMessageRequest": """
        group:1:Resource message_queue:2:MessageQueue filter_expression:3:FilterExpression batch_size:4:int32
        invisible_duration:5:Time auto_renew:6:bool long_polling_timeout:7:Time attempt_id:8:string
    """,
    "ReceiveMessageResponse": "status:1:Status message:2:Message delivery_timestamp:3:Time",
    "AckMessageEntry": "message_id:1:string receipt_handle:2:string",
    "AckMessageRequest": "group:1:Resource topic:2:Resource entries:3:AckMessageEntry*",
    "AckMessageResultEntry": "message_id:1:string receipt_handle:2:string status:3:Status",
    "AckMessageResponse": "status:1:Status entries:2:AckMessageResultEntry*",
    "ChangeInvisibleDurationRequest": """
        group:1:Resource topic:2:Resource receipt_handle:3:string invisible_duration:4:Time
    """,
    "ChangeInvisibleDurationResponse": "status:1:Status receipt_handle:2:string",
    "ForwardMessageToDeadLetterQueueRequest": "group:1:Resource topic:2:Resource receipt_handle:3:string",
}

Proto = Any
"""A protobuf message. Its class is built at run time, so its fields have no static types."""

_Field = descriptor_pb2.FieldDescriptorProto


def build_classes(fields_by_name: dict[str, str]) -> dict[str, Any]:
    """The classes have a pool of their own, so that an SDK can be imported in the same process."""
    file = descriptor_pb2.FileDescriptorProto(name="qmesh.proto", syntax="proto3")
    for name, fields in fields_by_name.items():
        message = file.message_type.add(name=name)
        for field_name, number, marked_type in (each.split(":") for each in fields.split()):
            label = _Field.LABEL_REPEATED if marked_type.endswith("*") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (kind := marked_type.rstrip("*?")) in fields_by_name:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if marked_type.endswith("?"):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field_name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in fields_by_name}


CLASSES: Final = build_classes(FIELDS)


def to_ms(time: Proto) -> int:
    return int(time.seconds * 1000 + time.nanos // 1_000_000)


def from_ms(time_ms: int) -> dict[str, int]:
    """The fields of a `Time`."""
    return {"seconds": time_ms // 1000, "nanos": time_ms % 1000 * 1_000_000}
