# Metrics arrive over OTLP, so nothing is scraped.
otlp:
  translation_strategy: UnderscoreEscapingWithSuffixes # the names that the dashboard uses

storage:
  tsdb:
    out_of_order_time_window: 30m # A Collector's retries arrive late.
