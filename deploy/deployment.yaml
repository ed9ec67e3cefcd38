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
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triton
          image: dalidet
          args:
            - tritonserver
            - --model-repository=/models
            - --cuda-memory-pool-byte-size=0:2147483648
            - --exit-timeout-secs=30
            # A client looks up the Service again only when a connection ends, so this is how new pods get traffic.
            - --grpc-max-connection-age=30000
            - --grpc-max-connection-age-grace=120000
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          startupProbe:  # Triton opens its ports after loading and warming up
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # keeps answering until the pod has left the Services and its clients have reconnected
              exec: {command: [sleep, "35"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
