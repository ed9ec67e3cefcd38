# Only Prometheus may call these pods. Name its namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dalidet-cameras
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: dalidet-cameras}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8003}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
