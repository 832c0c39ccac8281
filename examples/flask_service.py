"""A sync service. The agent and `setup()` are made once, before the workers fork.

gunicorn --preload --workers 2 --threads 8 examples.flask_service:app
curl localhost:8000/ask --json '{"prompt": "Where is order 41?"}'
"""

from flask import Flask, request

import agent_otel
from examples.support import support

agent_otel.setup("support-api")
app = Flask(__name__)


@app.post("/ask")
def ask() -> dict[str, str | None]:
    result = support.run_sync(request.get_json()["prompt"])
    return {"text": result.text, "trace_id": result.trace_id}
