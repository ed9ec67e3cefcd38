# Helm values for prometheus-adapter: the mean time that a pod takes over a request, and 0 for an idle pod.
# Not Triton's queue time: requests wait for the compiled engine where Triton does not count it.
rules:
  custom:
    - seriesQuery: 'nv_inference_request_duration_us{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: triton_request_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(nv_inference_request_duration_us{<<.LabelMatchers>>,model=~".*(detect|evaluate)"}[1m])) / 1e6
        / clamp_min(sum by (<<.GroupBy>>) (rate(nv_inference_request_success{<<.LabelMatchers>>,model=~".*(detect|evaluate)"}[1m])), 0.001)
