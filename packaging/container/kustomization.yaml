apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
images:
  - name: colld
    newName: registry.example.com/colld # where you have pushed the image
