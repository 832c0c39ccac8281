stream_over_http_enabled: true

server:
  http_listen_port: 3200

distributor:
  # The default of 2,048 would cut content, and break its JSON, once
  # AGENT_OTEL_MAX_CONTENT_BYTES is raised.
  max_attribute_bytes: 65536
  receivers:
    otlp:
      protocols:
        grpc:
          endpoint: 0.0.0.0:4317
        http:
          endpoint: 0.0.0.0:4318

storage:
  trace:
    backend: local
    wal:
      path: /var/tempo/wal
    local:
      path: /var/tempo/blocks

usage_report:
  reporting_enabled: false
