# One compile cache for all pods. The first compiles while the others wait, and later ones only load the result.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: dalidet}
      spec:
        template:
          spec:
            volumes:
              - {name: cache, emptyDir: null, persistentVolumeClaim: {claimName: dalidet-cache}}
