apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dalidet
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: dalidet}
