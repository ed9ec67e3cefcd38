# Headless: the name resolves to every ready pod, and the client takes them in turns. Behind a cluster IP, all of a
# client's requests would share one connection and so one pod.
apiVersion: v1
kind: Service
metadata:
  name: dalidet
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: v1
kind: Service
metadata:
  name: dalidet-http
spec:
  ports:
    - {name: gateway, port: 8080, targetPort: gateway}
