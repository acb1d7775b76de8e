# The loader on every node. docs/kubernetes.md shows an overlay.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: holdfast
labels:
  - pairs:
      app.kubernetes.io/name: holdfast
    includeSelectors: true
resources:
  - namespace.yaml
  - rbac.yaml
  - own-node-only.yaml
  - quota.yaml
  - daemonset.yaml
configMapGenerator:
  # Any HOLDFAST_ variable. Its name has a hash, so a change rolls the DaemonSet.
  - name: holdfast-settings
    literals:
      - HOLDFAST_KUBERNETES_DEVICE_PLUGIN=true
      - HOLDFAST_LOG_LEVEL=info
