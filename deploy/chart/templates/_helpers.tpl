{{/* These take a list: the root context, and the name of a component. */}}
{{- define "space.labels" -}}
app.kubernetes.io/name: space
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "space.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels: {{- include "space.labels" . | nindent 2 }}
{{- end }}

{{- define "space.image" -}}
{{ required "set `image` to one that was built from deploy/Containerfile" .Values.image | quote }}
{{- end }}

{{- define "space.env" -}}
- {name: SPACE_BUCKET, value: {{ required "set `bucket` to s3://BUCKET/PREFIX" .Values.bucket | quote }}}
- {name: SPACE_CLUSTER_KEY_FILE, value: /run/space/key}
{{- if .Values.databaseAuthority }}
- {name: PGSSLROOTCERT, value: /run/database/ca.crt}
- {name: PGSSLMODE, value: verify-full}
{{- end }}
{{- end }}

{{- define "space.mounts" -}}
- {name: home, mountPath: /var/lib/space}
- {name: tmp, mountPath: /tmp}
- {name: key, mountPath: /run/space, readOnly: true}
{{- if .Values.databaseAuthority }}
- {name: database, mountPath: /run/database, readOnly: true}
{{- end }}
{{- end }}

{{- define "space.volumes" -}}
- {name: tmp, emptyDir: {}}
- {name: key, secret: {secretName: {{ .Values.keySecret | quote }}}}
{{- with .Values.databaseAuthority }}
- {name: database, configMap: {name: {{ quote . }}}}
{{- end }}
{{- end }}

{{/* These take the list too. */}}
{{- define "space.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "space.metadata" . | nindent 2 }}
  annotations: {{- toYaml (first .).Values.serviceAccountAnnotations | nindent 4 }}
{{- end }}

{{- define "space.pod" -}}
serviceAccountName: {{ (first .).Release.Name }}-{{ last . }}
imagePullSecrets: {{- toYaml (first .).Values.imagePullSecrets | nindent 2 }}
enableServiceLinks: false
{{- end }}

{{- define "space.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end }}
