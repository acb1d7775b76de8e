# RBAC cannot say "its own Node". This does, by the node that a pod's token is bound to, so that one
# machine that is broken into cannot vouch for another or change what the kubelet reports.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdfast-own-node-only
  labels: {{- include "holdfast.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [nodes/status, events]
  matchConditions:
    - name: the-agent
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*holdfast-agent')
  variables:
    - name: prefix
      expression: "'sandbox.{{ .Values.extensionDomain }}/'"
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: isEvent
      expression: request.resource.resource == 'events'
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: oldLabels
      expression: oldObject.metadata.?labels.orValue({})
  validations:
    - message: holdfast may write only to the Node that its pod is on
      reason: Forbidden
      expression: >-
        variables.isEvent
        ? object.involvedObject.kind == 'Node' && object.involvedObject.name == variables.node
        : object.metadata.name == variables.node
    - message: holdfast may change only its own labels
      reason: Forbidden
      expression: >-
        variables.isEvent || [variables.labels, variables.oldLabels].all(labels, labels.all(name,
        name.startsWith(variables.prefix) || variables.labels[?name] == variables.oldLabels[?name]))
    - message: holdfast may change only its own conditions
      reason: Forbidden
      expression: >-
        variables.isEvent ||
        object.status.?conditions.orValue([]).filter(one, !one.type.startsWith('HoldfastSandbox')) ==
        oldObject.status.?conditions.orValue([]).filter(one, !one.type.startsWith('HoldfastSandbox'))
    - message: holdfast may change nothing but labels and conditions
      reason: Forbidden
      expression: >-
        variables.isEvent || [object, oldObject].all(node,
        node.status.all(field, field == 'conditions' || object.status[?field] == oldObject.status[?field]) &&
        node.metadata.all(field, field in ['labels', 'managedFields'] ||
        object.metadata[?field] == oldObject.metadata[?field]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdfast-own-node-only
  labels: {{- include "holdfast.labels" . | nindent 4 }}
spec:
  policyName: holdfast-own-node-only
  validationActions: [Deny]
