{{/* The container that `wait-for` injects, less its name and its arguments. It meets `restricted` by itself. */}}
{{- define "gracedelete.sidecar" -}}
{{- $container := include "gracedelete.container" . | fromYaml }}
{{- $context := merge (dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault")) $container.securityContext }}
{{- if not (include "gracedelete.openShift" .) }}{{ $_ := set $context "runAsUser" 65532 }}{{ end }}
{{- $own := dict "image" (trim .Values.sidecar.image | default $container.image) "resources" .Values.sidecar.resources "securityContext" $context }}
{{- toYaml (merge $own (omit $container "securityContext")) }}
{{- end }}

{{- define "gracedelete.env" -}}
{{- $v := .Values }}
{{- if eq (include "gracedelete.word" $v.drainBy) "gate" }}
{{- fail "drainBy: the readiness gate was removed in 0.3.0; replace gate with sleep" }}
{{- end }}
{{- $settings := dict
  "INTERVAL" (include "gracedelete.duration" (list "interval" $v.interval 100))
  "DRAIN_DELAY" (include "gracedelete.duration" (list "drainDelay" $v.drainDelay 0))
  "DEADLINE" (include "gracedelete.duration" (list "deadline" $v.deadline 0))
  "MAX_DEADLINE" (include "gracedelete.duration" (list "maxDeadline" $v.maxDeadline 0))
  "RESYNC_PERIOD" (include "gracedelete.duration" (list "resyncPeriod" $v.resyncPeriod 1000))
  "SHUTDOWN_DELAY" (include "gracedelete.duration" (list "shutdownDelay" $v.shutdownDelay 0))
  "DRAIN_BY" (include "gracedelete.word" $v.drainBy)
  "ADD_STARTUP_PROBE" (include "gracedelete.on" $v.addStartupProbe | default "false")
  "REPLACE_FIRST" (include "gracedelete.word" $v.replaceFirst)
  "SIDECAR" (include "gracedelete.sidecar" . | fromYaml | toJson | replace "$" "$$")
  "SIDECAR_PORT" (int $v.sidecar.port | toString)
  "PASS_THROUGH_USERS" (join "," $v.passThroughUsers | replace "$" "$$")
  "MODE" (include "gracedelete.word" $v.mode)
  "LOG_LEVEL" (include "gracedelete.word" $v.logLevel)
  "LOG_FORMAT" (include "gracedelete.word" $v.logFormat)
  "NAMESPACE" .Release.Namespace
  "PORT" (include "gracedelete.port" .) }}
{{- /* `helm upgrade --reuse-values` brings no default for a new value, and then the binary's applies. */}}
{{- if not (kindIs "invalid" $v.shellImages) }}
{{- $_ := set $settings "SHELL_IMAGES" (join "," $v.shellImages | replace "$" "$$") }}
{{- end -}}
- name: GRACEDELETE_HOST
  valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}
# Left alone, glibc would keep the memory of a burst of large reviews.
- {name: GLIBC_TUNABLES, value: "glibc.malloc.mmap_threshold=524288:glibc.malloc.trim_threshold=1048576"}
{{- range $name, $value := $settings }}
- {name: GRACEDELETE_{{ $name }}, value: {{ toJson $value }}}
{{- end }}
{{- end }}

{{- define "gracedelete.probes" -}}
startupProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 1
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{- $hostNetwork := include "gracedelete.on" .Values.hostNetwork }}
{{- $shutdownDelay := include "gracedelete.duration" (list "shutdownDelay" .Values.shutdownDelay 0) -}}
apiVersion: apps/v1
kind: Deployment
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  replicas: {{ int .Values.replicaCount }}
  strategy:
    # A host port cannot be shared, so there the old pod may have to go first.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ empty $hostNetwork | ternary 0 1 }}}
  # Gives the Service time to route to a new pod before an old one is stopped.
  minReadySeconds: 2
  selector:
    matchLabels:
      {{- include "gracedelete.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml (merge (include "gracedelete.selector" . | fromYaml) (include "gracedelete.labels" . | fromYaml) .Values.podLabels) | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "kubectl.kubernetes.io/default-container" "controller") .Values.podAnnotations) | nindent 8 }}
    spec:
      serviceAccountName: gracedelete
      terminationGracePeriodSeconds: {{ add 35 (mustDateModify $shutdownDelay (toDate "2006-01-02Z07" "1970-01-01Z")).Unix }}
      {{- include "gracedelete.pod" . | nindent 6 }}
      {{- if $hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "matchLabelKeys" (list "pod-template-hash") "labelSelector" (dict "matchLabels" (include "gracedelete.selector" . | fromYaml)) }}
        {{- toYaml (.Values.topologySpreadConstraints | default (list $spread)) | nindent 8 }}
      containers:
        - name: webhook
          args: [webhook]
          {{- include "gracedelete.container" . | nindent 10 }}
          env:
            {{- include "gracedelete.env" . | nindent 12 }}
            - {name: GRACEDELETE_ADMIN_PORT, value: "{{ int .Values.ports.webhookAdmin }}"}
          ports:
            - {name: https, containerPort: {{ include "gracedelete.port" . }}, protocol: TCP}
            - {name: webhook-admin, containerPort: {{ int .Values.ports.webhookAdmin }}, protocol: TCP}
          {{- include "gracedelete.probes" "webhook-admin" | nindent 10 }}
          resources:
            {{- toYaml .Values.resources.webhook | nindent 12 }}
        - name: controller
          args: [controller]
          {{- include "gracedelete.container" . | nindent 10 }}
          env:
            {{- include "gracedelete.env" . | nindent 12 }}
            - {name: GRACEDELETE_ADMIN_PORT, value: "{{ int .Values.ports.controllerAdmin }}"}
            - {name: GRACEDELETE_RECONCILE_INTERVAL, value: {{ include "gracedelete.duration" (list "reconcileInterval" .Values.reconcileInterval 1000) | quote }}}
            - {name: GRACEDELETE_CERTIFICATE_LIFETIME, value: {{ include "gracedelete.duration" (list "certificates.lifetime" .Values.certificates.lifetime 20000) | quote }}}
            {{- with include "gracedelete.certificateSource" . }}
            - {name: GRACEDELETE_CERTIFICATE_SOURCE, value: {{ toJson . }}}
            {{- end }}
            - {name: GRACEDELETE_STANDBY, value: "true"}
            - name: GRACEDELETE_IDENTITY
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
          ports:
            - {name: control-admin, containerPort: {{ int .Values.ports.controllerAdmin }}, protocol: TCP}
          {{- include "gracedelete.probes" "control-admin" | nindent 10 }}
          resources:
            {{- toYaml .Values.resources.controller | nindent 12 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  # Lets a lone replica go, and a broken one at any time, so it never blocks a node drain.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gracedelete.selector" . | nindent 6 }}
