{{- if .Values.controller.enabled }}
{{- $it := list . "controller" }}
{{- $name := printf "%s-controller" .Release.Name }}
# A control plane that serves the resources, and no port.
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "space.labels" $it | nindent 8 }}
    spec:
      {{- include "space.pod" $it | nindent 6 }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      containers:
        - name: space
          image: {{ include "space.image" . }}
          args:
            - serve
            - --role=control
            - --lease={{ .Values.lease }}
            - --kubernetes
            - --guard-nodes={{ .Release.Namespace }}/{{ .Release.Name }}-guard
          env: {{- include "space.env" . | nindent 12 }}
          envFrom:
            - secretRef: {name: {{ .Values.credentialsSecret | quote }}}
          resources: {{- toYaml .Values.controller.resources | nindent 12 }}
          securityContext: {{- include "space.confined" . | nindent 12 }}
          volumeMounts: {{- include "space.mounts" . | nindent 12 }}
      volumes: {{- include "space.volumes" . | nindent 8 }}
        - {name: home, emptyDir: {}}
---
{{ include "space.account" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "space.metadata" $it | nindent 2 }}
rules:
  - apiGroups: [space.internal]
    resources: [sandboxes, sandboxpools, sandboxtemplates]
    verbs: [list, watch, patch]
  - apiGroups: [space.internal]
    resources: [sandboxes/status, sandboxpools/status, sandboxtemplates/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "space.metadata" $it | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
