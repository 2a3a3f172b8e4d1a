# The dashboard's panels, three to a row. Queries are keyed by their legend.
# $release selects the release's series, and $scoring those of its scoring routes.
- title: Requests
  unit: reqps
  queries:
    "{{route}} {{status}}": sum by (route, status) (rate(margrave_request_duration_seconds_count{$scoring}[$__rate_interval]))
- title: Latency
  unit: s
  queries:
    "{{model}} p50": histogram_quantile(0.5, sum by (model, le) (rate(margrave_request_duration_seconds_bucket{$scoring, status="200"}[$__rate_interval])))
    "{{model}} p99": histogram_quantile(0.99, sum by (model, le) (rate(margrave_request_duration_seconds_bucket{$scoring, status="200"}[$__rate_interval])))
- title: Rejected requests
  unit: reqps
  queries:
    "{{model}} {{reason}}": sum by (model, reason) (rate(margrave_refusals_total{$release}[$__rate_interval]))

- title: Rows scored
  unit: rowsps
  queries:
    "{{model}}": sum by (model) (rate(margrave_rows_total{$release}[$__rate_interval]))
- title: Mean batch size
  unit: short
  queries:
    "{{model}} rows": sum by (model) (rate(margrave_batch_rows_sum{$release}[$__rate_interval])) / sum by (model) (rate(margrave_batch_rows_count{$release}[$__rate_interval]))
    "{{model}} requests": sum by (model) (rate(margrave_batch_requests_sum{$release}[$__rate_interval])) / sum by (model) (rate(margrave_batch_requests_count{$release}[$__rate_interval]))
- title: Backlog
  unit: s
  queries:
    "{{pod}}": margrave_backlog_seconds{$release}

- title: Feature drift, top 10
  unit: short
  queries:
    "{{model}} {{feature}}": topk(10, max by (model, feature) (margrave_feature_drift{$release}))
- title: Decision value drift
  unit: short
  queries:
    "{{model}}": max by (model) (margrave_decision_drift{$release})
- title: Versions
  unit: short
  queries:
    "{{model}} {{version}}": count by (model, version) (margrave_model_info{$release})

- title: Predictions by class
  unit: rowsps
  queries:
    "{{model}} {{class}}": sum by (model, class) (rate(margrave_predictions_total{$release}[$__rate_interval]))
- title: Out-of-support rows
  unit: percentunit
  queries:
    "{{model}}": sum by (model) (rate(margrave_far_rows_total{$release}[$__rate_interval])) / sum by (model) (rate(margrave_rows_total{$release}[$__rate_interval]))
- title: Missing values and unseen categories
  unit: cps
  queries:
    "{{model}} {{feature}} missing": sum by (model, feature) (rate(margrave_filled_cells_total{$release}[$__rate_interval]))
    "{{model}} {{feature}} unseen": sum by (model, feature) (rate(margrave_unseen_categories_total{$release}[$__rate_interval]))

- title: Pods
  unit: short
  queries:
    ready: sum(margrave_ready{$release})
    store unreachable: sum(margrave_store_unreachable{$release})
- title: Support vectors
  unit: short
  queries:
    "{{model}}": max by (model) (margrave_support_vectors{$release})
- title: Reloads
  unit: short
  queries:
    "{{result}}": sum by (result) (increase(margrave_reloads_total{$release}[$__rate_interval]))

- title: CPU cores used
  unit: short
  queries:
    total: sum(rate(process_cpu_seconds_total{$release}[$__rate_interval]))
    kernel evaluation: sum(rate(margrave_kernel_duration_seconds_sum{$release}[$__rate_interval]))
- title: Memory
  unit: bytes
  queries:
    "{{pod}} resident": process_resident_memory_bytes{$release}
    "{{pod}} requests": margrave_bytes_in_flight{$release}
- title: Requests in flight
  unit: short
  queries:
    "{{pod}}": margrave_requests_in_flight{$release}
