"""`helm test`: send each model's example row to the Service at argv[1], and check the prediction."""

import json
import os
import sys
import time
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

MAX_ATTEMPTS = 60


def fetch_json(path: str, body: object = None) -> Any:
    """GET `path`, or POST `body` to it. Retry on status 503 and connection errors, and exit on failure."""
    headers = {"content-type": "application/json"}
    if api_key := os.environ.get("MARGRAVE_API_KEY"):
        headers["authorization"] = f"Bearer {api_key.strip()}"
    request = Request(sys.argv[1] + path, None if body is None else json.dumps(body).encode(), headers)
    for _ in range(MAX_ATTEMPTS):
        try:
            with urlopen(request, timeout=3) as http_response:
                return json.load(http_response)
        except HTTPError as error:
            cause = f"{error.code} {error.read().decode(errors='replace')}"
            if error.code != 503:
                break
        except OSError as error:  # The Service has no ready pod yet.
            cause = str(error)
        time.sleep(1)
    sys.exit(f"{path}: {cause}")


fetch_json("/readyz")
for model_summary in fetch_json("/models")["models"]:
    route = f"/models/{quote(model_summary['name'])}"
    model = fetch_json(f"{route}/model")
    response = fetch_json(f"{route}/predict", {"instances": [model["example"]]})
    print(json.dumps(response))
    [prediction] = response["predictions"]
    if model["classes"] and prediction not in model["classes"]:
        sys.exit(f"{route}: the prediction {prediction!r} is not one of the model's classes")
