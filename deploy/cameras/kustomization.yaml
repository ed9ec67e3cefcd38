# dalidet cameras, beside the server of the folder above. See docs/cameras.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: dalidet-cameras}
    includeSelectors: true
resources:
  - stateful-set.yaml
  - network-policy.yaml
configMapGenerator:
  - name: dalidet-cameras
    files: [cameras.toml]
    options: {disableNameSuffixHash: true}  # so that an edit reaches the running pods, and restarts none
images:
  # Set these to the image that you pushed.
  - name: dalidet
    newName: dalidet
    newTag: gpu
