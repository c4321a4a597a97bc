import os
import sys

from twisted.application.service import Application

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
from app import bus

application = Application("social")
bus.setServiceParent(application)
