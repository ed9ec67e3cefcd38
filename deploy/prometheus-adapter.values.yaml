# Helm values for prometheus-adapter. Both metrics are 0 for an idle pod: without a value, the autoscaler removes no pod.
# irate takes the last two scrapes, and 4 minutes hold two even if Prometheus scrapes once a minute and misses one.
metricsRelistInterval: 4m  # the adapter forgets a metric that has had no scrape for this long
rules:
  custom:
    # The mean time that a pod takes over an image.
    # Not Triton's queue time: requests wait for the compiled engine where Triton does not count it.
    - seriesQuery: &series 'nv_inference_request_duration_us{namespace!="",pod!=""}'
      resources: &resources
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: triton_request_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (irate(nv_inference_request_duration_us{<<.LabelMatchers>>,model=~"(.*_)?(detect|detect_stream|evaluate)"}[4m])) / 1e6
        / clamp_min(sum by (<<.GroupBy>>) (irate(nv_inference_request_success{<<.LabelMatchers>>,model=~"(.*_)?(detect|detect_stream|evaluate)"}[4m])), 0.001)
    # The mean number of pieces of video in a pod: the seconds that they spend there in each second.
    # Their time would say nothing of the load, since a piece has any number of frames.
    - seriesQuery: *series
      resources: *resources
      name: {matches: ".*", as: triton_video_pieces}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (irate(nv_inference_request_duration_us{<<.LabelMatchers>>,model=~"(.*_)?detect_video"}[4m])) / 1e6
        or 0 * sum by (<<.GroupBy>>) (nv_inference_request_duration_us{<<.LabelMatchers>>})
