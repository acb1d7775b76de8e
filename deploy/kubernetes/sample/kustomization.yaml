# Apart from the base, because a Job cannot be changed: there, it would fail each apply of a new image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: holdfast
resources:
  - job.yaml
