# The second tier. It sends TRACE_BACKEND every trace that a policy keeps.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

processors:
  memory_limiter:
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20
  tail_sampling:
    # The wait starts at a trace's first span, and the run's own span comes last.
    decision_wait: 10m
    decision_wait_after_root_received: 30s
    # At least the traces that start in one wait: a trace pushed out before its decision is lost.
    num_traces: 200000
    decision_cache: # Later spans follow the decision on their trace.
      sampled_cache_size: 2000000
      non_sampled_cache_size: 2000000
    policies:
      - name: failed
        type: status_code
        status_code:
          status_codes: [ERROR]
      - name: failed-over
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["agent_otel.failover.count"] > 0
            - span.attributes["agent_otel.failover.skipped"] != nil
      - name: slow
        type: latency
        latency:
          threshold_ms: 60000
      - name: costly
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["agent_otel.cost.total_usd"] >= 0.5
      - name: still-running # It outlasted the wait, so it is slow, and may yet fail.
        type: and
        and:
          and_sub_policy:
            - name: begun
              type: ottl_condition
              ottl_condition:
                error_mode: ignore
                span:
                  - span.attributes["agent_otel.invocation.id"] != nil
            - name: not-ended
              type: not
              not:
                not_sub_policy:
                  name: ended
                  type: ottl_condition
                  ottl_condition:
                    error_mode: ignore
                    span:
                      - >-
                        span.attributes["gen_ai.operation.name"] == "invoke_agent"
                        and span.attributes["agent_otel.parent.invocation.id"] == nil
      - name: the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: 10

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

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, tail_sampling]
      exporters: [otlp_grpc]
