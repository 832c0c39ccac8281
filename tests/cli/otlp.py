"""Small synthetic OTLP documents."""

import json

TRACE = "0af7651916cd43dd8448eb211c80319c"
EPOCH = 1_700_000_000 * 10**9


def attribute(key, value):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    if isinstance(value, list):
        return {
            "key": key,
            "value": {"arrayValue": {"values": [{"stringValue": v} for v in value]}},
        }
    return {"key": key, "value": {kinds[type(value)]: str(value) if type(value) is int else value}}


def span(number, name, parent=None, ms=(0, 10), attributes=None, *, failed=False, trace=TRACE):
    return {
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(EPOCH + ms[0] * 10**6),
        "endTimeUnixNano": str(EPOCH + ms[1] * 10**6),
        "attributes": [attribute(*item) for item in (attributes or {}).items()],
        "status": {"code": 2} if failed else {},
    }


def chat(number, model, parent, ms, tokens=None, cost=None, *, failed=False):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    if tokens:
        attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = tokens
    if cost is not None:
        attributes["agent_otel.cost.usd"] = cost
    return span(number, f"chat {model}", parent, ms, attributes, failed=failed)


def document(*spans, service="shop"):
    resource = {"attributes": [attribute("service.name", service)]}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}


def write(folder, *spans):
    path = folder / "trace.json"
    path.write_text(json.dumps(document(*spans)))
    return path
