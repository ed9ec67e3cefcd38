apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dalidet-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
