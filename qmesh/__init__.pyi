from qmesh.client import AmqpMessage as AmqpMessage
from qmesh.client import ClientError as ClientError
from qmesh.client import Message as Message
from qmesh.client import Producer as Producer
from qmesh.client import PullConsumer as PullConsumer
from qmesh.client import PushConsumer as PushConsumer
from qmesh.client import ReceivedMessage as ReceivedMessage
from qmesh.client import Reject as Reject
from qmesh.client import Retry as Retry
from qmesh.client import SendResult as SendResult
from qmesh.client import Sql as Sql
from qmesh.client import amqp_connect as amqp_connect
from qmesh.service import BrokerInstance as BrokerInstance
from qmesh.service import BrokerOptions as BrokerOptions
from qmesh.service import VmBroker as VmBroker

__version__: str
