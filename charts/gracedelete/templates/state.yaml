# The controller fills these in. They are rendered empty so that an upgrade keeps their content and an uninstall removes them.
apiVersion: v1
kind: Secret
{{ include "gracedelete.metadata" (dict "root" $) }}
type: Opaque
---
apiVersion: coordination.k8s.io/v1
kind: Lease
{{ include "gracedelete.metadata" (dict "root" $) }}
{{- if include "gracedelete.standalone" . }}
---
# The entries of `gracedelete history`.
apiVersion: v1
kind: ConfigMap
{{ include "gracedelete.metadata" (dict "root" $) }}
{{- end }}
