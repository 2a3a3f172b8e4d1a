"""Make the server's timeouts and drain delay use the mtime of CLOCK_FILE as the monotonic clock.

Python imports this module at startup; see `clock.py`.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import uvicorn.server

import margrave_service.server

clock_file = Path(os.environ["CLOCK_FILE"])
fake_time = SimpleNamespace(monotonic=lambda: clock_file.stat().st_mtime, time=time.time)
uvicorn.server.time = margrave_service.server.time = fake_time
