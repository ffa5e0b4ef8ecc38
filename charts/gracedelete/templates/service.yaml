apiVersion: v1
kind: Service
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  selector:
    {{- include "gracedelete.selector" . | nindent 4 }}
  ports:
    - {name: https, port: {{ int .Values.ports.service }}, targetPort: https, protocol: TCP}
    - {name: webhook-admin, port: {{ int .Values.ports.webhookAdmin }}, targetPort: webhook-admin, protocol: TCP}
    - {name: control-admin, port: {{ int .Values.ports.controllerAdmin }}, targetPort: control-admin, protocol: TCP}
{{- if include "gracedelete.on" .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gracedelete
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: https, protocol: TCP}]
      from: {{ toJson .Values.networkPolicy.webhookFrom }}
    - ports: [{port: webhook-admin, protocol: TCP}, {port: control-admin, protocol: TCP}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
  # Only the API server is ever called, but a policy cannot name it. This lifts a default deny.
  egress: [{}]
{{- end }}
