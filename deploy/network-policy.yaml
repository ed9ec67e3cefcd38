# Who may call a pod. The pod itself may call no one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dalidet
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: dalidet}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8080}]  # the gateway asks for its token, so anyone may reach it
    - ports: [{port: 8001}]  # gRPC asks for nothing: only this namespace's pods with the label dalidet-client=true
      from:
        - podSelector:  # not matchLabels, to which kustomize would add this application's own label
            matchExpressions: [{key: dalidet-client, operator: In, values: ["true"]}]
    - ports: [{port: 8002}]  # Triton's metrics. Name the namespace of your Prometheus, or the autoscaler gets nothing
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
