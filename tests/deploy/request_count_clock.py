"""An extra locustfile that counts 200 requests as one second, so CPU speed cannot shorten a run."""

from locust import LoadTestShape

LoadTestShape.get_run_time = lambda shape: shape.runner.stats.total.num_requests / 200
