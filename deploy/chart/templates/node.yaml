{{- $it := list . "node" }}
{{- $node := .Values.node }}
{{- $budget := required "set `node.memoryBudget`, such as 200Gi" $node.memoryBudget }}
{{- $resources := merge (deepCopy $node.resources) (dict "requests" (dict "memory" $budget)) }}
{{- if not (or $node.privileged $node.gvisor $node.allowEmulation) }}
{{- $resources = merge $resources (dict "limits" (dict $node.kvmResource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "space.labels" $it | nindent 8 }}
      annotations:
        space.internal/config: {{ sha256sum $node.config | quote }}
    spec:
      automountServiceAccountToken: false
      {{- include "space.pod" $it | nindent 6 }}
      # SIGTERM drains the node.
      terminationGracePeriodSeconds: {{ int $node.drainSeconds }}
      nodeSelector: {{- toYaml $node.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml $node.tolerations | nindent 8 }}
      # The directory on the host is root's.
      securityContext: {runAsUser: 0}
      containers:
        - name: space
          image: {{ include "space.image" . }}
          args:
            - serve
            - --role=node
            - --lease={{ .Values.lease }}
            - --listen=$(POD_IP):{{ $node.port }}
            - --memory-budget={{ $budget }}
            {{- if $node.gvisor }}
            - --backend=gvisor
            {{- end }}
            {{- if $node.allowEmulation }}
            - --allow-emulation
            {{- end }}
          env: {{- include "space.env" . | nindent 12 }}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: SPACE_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if $node.registrySecret }}
            - {name: DOCKER_CONFIG, value: /run/docker}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ .Values.credentialsSecret | quote }}}
            {{- if $node.configSecret }}
            - secretRef: {name: {{ $node.configSecret | quote }}}
            {{- end }}
          ports:
            - {name: node, containerPort: {{ $node.port }}}
          # It may have to mount its storage and adopt many VMs.
          startupProbe:
            httpGet: {path: /healthz, port: node, scheme: HTTPS}
            failureThreshold: 60
          # A restart ends its VMs, so it is given minutes.
          livenessProbe:
            httpGet: {path: /healthz, port: node, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: node, scheme: HTTPS}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            {{- if $node.privileged }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "space.confined" . | nindent 12 }}
            {{- end }}
          volumeMounts: {{- include "space.mounts" . | nindent 12 }}
            - {name: config, mountPath: /var/lib/space/config.toml, subPath: config.toml, readOnly: true}
            {{- if $node.registrySecret }}
            - {name: docker, mountPath: /run/docker, readOnly: true}
            {{- end }}
      volumes: {{- include "space.volumes" . | nindent 8 }}
        - {name: home, hostPath: {path: {{ $node.hostPath | quote }}, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: {{ .Release.Name }}-node}}
        {{- with $node.registrySecret }}
        - name: docker
          secret: {secretName: {{ quote . }}, items: [{key: .dockerconfigjson, path: config.json}]}
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "space.metadata" $it | nindent 2 }}
data:
  config.toml: {{ $node.config | quote }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "space.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "space.labels" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: node
      from:
        {{- range list "control" "controller" }}
        - podSelector:
            matchLabels: {{- include "space.labels" (list $ .) | nindent 14 }}
        {{- end }}
---
{{ include "space.account" $it }}
