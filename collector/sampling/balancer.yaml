# The first of two tiers. It sends all the spans of a trace to the same sampler.
# SAMPLER_HOST is a DNS name with one address for each sampler, such as a headless service.
# Metrics go straight to PROMETHEUS_URL, so they count the runs that sampling drops.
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
  load_balancing:
    routing_key: traceID
    resolver:
      dns:
        hostname: ${env:SAMPLER_HOST}
        port: "4317"
    protocol:
      otlp:
        tls:
          insecure: true
        sending_queue:
          batch: # by bytes, to stay under the 4 MiB that a gRPC server accepts
            sizer: bytes
            min_size: 262144
            max_size: 3145728
            flush_timeout: 200ms
  otlp_http:
    endpoint: ${env:PROMETHEUS_URL}/api/v1/otlp

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [load_balancing]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http]
