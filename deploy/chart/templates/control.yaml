{{- $it := list . "control" }}
{{- $control := .Values.control }}
{{- if not (or $control.tlsSecret $control.allowPlainHttp) }}
{{- fail "keys would travel in the clear: set `control.tlsSecret`, or `control.allowPlainHttp`" }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $control.tlsSecret) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $control.replicas }}
  selector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "space.labels" $it | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "space.pod" $it | nindent 6 }}
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      containers:
        - name: space
          image: {{ include "space.image" . }}
          args:
            - serve
            - --role=control
            - --lease={{ .Values.lease }}
            - --listen=0.0.0.0:{{ $control.port }}
            {{- if $control.tlsSecret }}
            - --tls-cert=/run/tls/tls.crt
            - --tls-key=/run/tls/tls.key
            {{- else }}
            - --allow-plain-http
            {{- end }}
          env: {{- include "space.env" . | nindent 12 }}
          envFrom:
            - secretRef: {name: {{ .Values.credentialsSecret | quote }}}
          ports:
            - {name: api, containerPort: {{ $control.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}
            periodSeconds: 2
          resources: {{- toYaml $control.resources | nindent 12 }}
          securityContext: {{- include "space.confined" . | nindent 12 }}
          volumeMounts: {{- include "space.mounts" . | nindent 12 }}
            {{- if $control.tlsSecret }}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            {{- end }}
      volumes: {{- include "space.volumes" . | nindent 8 }}
        - {name: home, emptyDir: {}}
        {{- if $control.tlsSecret }}
        - {name: tls, secret: {secretName: {{ $control.tlsSecret | quote }}}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  selector: {{- include "space.labels" $it | nindent 4 }}
  # The steps of an E2B template build must reach one control plane.
  sessionAffinity: ClientIP
  ports:
    - {name: api, port: {{ $control.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
---
{{ include "space.account" $it }}
