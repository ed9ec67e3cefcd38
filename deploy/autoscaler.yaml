apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dalidet
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dalidet}
  minReplicas: 2
  maxReplicas: 16
  metrics:  # defined in prometheus-adapter.values.yaml. The one that asks for more pods wins
    - type: Pods
      pods:
        metric: {name: triton_request_seconds}
        target: {type: AverageValue, averageValue: 40m}  # 40 ms; set it to four times your model's idle latency
    - type: Pods
      pods:
        metric: {name: triton_video_pieces}
        target: {type: AverageValue, averageValue: "5"}  # a pod decodes one for each 4 GiB of its GPU, and at most 8
  behavior:
    scaleUp:  # latency grows steeply near saturation, so the step is capped
      policies: [{type: Percent, value: 50, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
