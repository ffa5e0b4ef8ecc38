{{- if include "gracedelete.on" .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "gracedelete.metadata" (dict "root" $ "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gracedelete
  endpoints: [{port: webhook-admin}, {port: control-admin}]
{{- end }}
{{- if include "gracedelete.on" .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gracedelete.metadata" (dict "root" $ "labels" .Values.prometheusRule.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if include "gracedelete.on" .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "gracedelete.metadata" (dict "root" $ "name" "gracedelete-dashboard" "labels" .Values.grafanaDashboard.labels) }}
data:
  gracedelete.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
