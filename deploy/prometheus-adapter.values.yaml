# Helm values for prometheus-adapter: the mean wait of a request for a pod's detector, and 0 for an idle pod.
rules:
  custom:
    - seriesQuery: 'nv_inference_queue_duration_us{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: triton_queue_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(nv_inference_queue_duration_us{<<.LabelMatchers>>,model=~".*detector"}[1m])) / 1e6
        / clamp_min(sum by (<<.GroupBy>>) (rate(nv_inference_request_success{<<.LabelMatchers>>,model=~".*detector"}[1m])), 0.001)
