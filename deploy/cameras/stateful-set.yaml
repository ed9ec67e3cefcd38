apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dalidet-cameras
spec:
  replicas: 1  # keep it equal to the number after the / of --part
  serviceName: dalidet-cameras
  podManagementPolicy: Parallel
  template:
    metadata:
      labels: {dalidet-client: "true"}  # which the server's network policy asks for
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8003"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: cameras
          image: dalidet
          args:
            - dalidet
            - cameras
            - /cameras/cameras.toml
            - --out=/seen
            - --url=dalidet:8001
            - --part=$(PART)/1
            - --processes=4
            - --metrics-host=0.0.0.0
            - --metrics-port=8003
          env:
            - name: PART
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: metrics, containerPort: 8003}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {memory: 4Gi}
          livenessProbe:
            tcpSocket: {port: metrics}
            initialDelaySeconds: 60
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: file, mountPath: /cameras, readOnly: true}
            - {name: passwords, mountPath: /secrets, readOnly: true}
            - {name: seen, mountPath: /seen}
      volumes:
        - {name: file, configMap: {name: dalidet-cameras}}
        - {name: passwords, secret: {secretName: dalidet-cameras, optional: true}}
  volumeClaimTemplates:
    - metadata: {name: seen}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}  # nothing is deleted without --keep-days
