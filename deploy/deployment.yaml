apiVersion: apps/v1
kind: Deployment
metadata:
  name: dalidet
spec:
  # No replicas: the autoscaler owns that number.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75  # the pause and the exit timeout below, and time to unload
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triton
          image: dalidet
          args:
            - tritonserver
            - --model-repository=/models
            - --exit-timeout-secs=30
            # A client looks up the Service again only when a connection ends, so this is how new pods get traffic.
            - --grpc-max-connection-age=30000
            - --grpc-max-connection-age-grace=120000
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          startupProbe:  # Triton opens its ports after compiling, loading and warming up
            grpc: {port: 8001}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:  # the ports are closed while the image's supervisor replaces a faulty Triton
            grpc: {port: 8001}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:  # a real picture, and time for the supervisor to act first
            exec: {command: [python3, -m, dalidet.server.probe]}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 6
          lifecycle:
            preStop:  # keeps answering until the pod has left the Services and its clients have reconnected
              exec: {command: [sleep, "35"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            - {name: scratch, mountPath: /tmp}
        - name: gateway
          image: dalidet
          args: [dalidet, gateway, --host=0.0.0.0, --token-file=/secrets/token]
          ports:
            - {name: gateway, containerPort: 8080}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          readinessProbe:  # the port alone: Triton's own probes speak for the pod
            tcpSocket: {port: gateway}
          lifecycle:
            preStop:
              exec: {command: [sleep, "30"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: gateway-scratch, mountPath: /tmp}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - {name: cache, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - {name: gateway-scratch, emptyDir: {}}
        - name: token  # no pod starts until you have made this Secret: see docs/deploy.md
          secret: {secretName: dalidet-gateway, items: [{key: token, path: token}]}
