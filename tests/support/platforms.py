"""For the tests that `make wine` also runs on Windows' Python."""

import sys
from unittest import skipIf

IS_WINDOWS = sys.platform == "win32"
posix_only = skipIf(IS_WINDOWS, "Windows has nothing of the kind")
