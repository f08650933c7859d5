{{- if .Values.controller.enabled }}
{{- $it := list . "guard" }}
{{- $name := printf "%s-guard" .Release.Name }}
{{- $controller := printf "%s-controller" .Release.Name }}
# The controller makes one of these pods for each node. A drain waits for it, and not for a DaemonSet's.
apiVersion: v1
kind: PodTemplate
metadata: {{- include "space.metadata" $it | nindent 2 }}
template:
  metadata:
    labels: {{- include "space.labels" $it | nindent 6 }}
      sidecar.istio.io/inject: "false"
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
      linkerd.io/inject: disabled
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 6 }}
    # It ignores SIGTERM. So one that is evicted just as its node gets a sandbox still holds the drain.
    terminationGracePeriodSeconds: {{ int .Values.node.drainSeconds }}
    tolerations: [{operator: Exists}]
    securityContext: {runAsNonRoot: true, runAsUser: 65532}
    containers:
      - name: guard
        image: {{ include "space.image" . }}
        command: [sleep, infinity]
        resources:
          requests: {cpu: 1m, memory: 8Mi}
        securityContext: {{- include "space.confined" . | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  # More than there can be, so that none is evicted. `maxUnavailable` needs pods that can be scaled.
  minAvailable: 1000000
  selector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
    matchExpressions:
      - {key: space.internal/state, operator: NotIn, values: [empty]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "space.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "space.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $controller }}, namespace: {{ .Release.Namespace | quote }}}
---
# The right to make any pod would be the right to be root on every machine.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Namespace }}-{{ $name }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $controller }}'
  validations:
    - message: the controller may touch only guards
      expression: >-
        oldObject == null || oldObject.metadata.?labels[?'space.internal/guard'].orValue('') == '{{ $name }}'
    - message: a guard runs `sleep infinity` and nothing else
      expression: >-
        object == null || !has(object.spec.initContainers) && object.spec.containers.all(it,
          it.image == (oldObject == null ? {{ include "space.image" . }} : oldObject.spec.containers[0].image)
          && it.command == ['sleep', 'infinity'] && !has(it.volumeMounts) && !has(it.env) && !has(it.envFrom)
          && !has(it.lifecycle) && !has(it.startupProbe) && !has(it.livenessProbe) && !has(it.readinessProbe))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Namespace }}-{{ $name }}
spec:
  policyName: {{ .Release.Namespace }}-{{ $name }}
  validationActions: [Deny]
{{- end }}
