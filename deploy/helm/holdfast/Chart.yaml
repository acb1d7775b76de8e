apiVersion: v2
name: holdfast
description: The holdfast agent on each node, which gives pods gVisor sandboxes
type: application
version: 0.1.0
appVersion: "0.1.0"
# ValidatingAdmissionPolicy. The suffix lets in a cloud's versions, such as 1.30.1-gke.1.
kubeVersion: ">=1.30.0-0"
