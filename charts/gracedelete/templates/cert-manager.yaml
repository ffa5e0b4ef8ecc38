{{- if include "gracedelete.on" .Values.certificates.certManager.enabled }}
{{- $issuer := .Values.certificates.certManager.issuerRef }}
{{- if not $issuer -}}
apiVersion: cert-manager.io/v1
kind: Issuer
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  selfSigned: {}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
{{ include "gracedelete.metadata" (dict "root" $) }}
spec:
  secretName: {{ include "gracedelete.certificateSource" . }}
  commonName: gracedelete
  dnsNames: [gracedelete.{{ .Release.Namespace }}.svc]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256}
  issuerRef: {{ toJson ($issuer | default (dict "name" "gracedelete" "kind" "Issuer")) }}
{{- end }}
