apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: dalidet}
    includeSelectors: true
resources:
  - deployment.yaml
  - services.yaml
  - network-policy.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
# With storage that many pods can write, this spares a new pod the compilation:
# components: [shared-cache]
images:
  # Set these to the image that you pushed.
  - name: dalidet
    newName: dalidet
    newTag: gpu
