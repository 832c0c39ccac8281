# One Collector: every trace goes to TRACE_BACKEND (Jaeger or Tempo), and metrics to Prometheus.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

exporters:
  otlp_grpc:
    endpoint: ${env:TRACE_BACKEND}
    tls:
      insecure: true
    sending_queue:
      batch: # by bytes, to stay under the 4 MiB that a gRPC server accepts
        sizer: bytes
        min_size: 262144
        max_size: 3145728
        flush_timeout: 200ms
  otlp_http:
    endpoint: http://prometheus:9090/api/v1/otlp

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
