{{/* What it takes to finish or put back a request, for the controller and for `release-all`. */}}
{{- define "gracedelete.controllerRules" -}}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [limitranges, namespaces, nodes, services], verbs: [list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [""], resources: [replicationcontrollers], verbs: [get, list, watch]}
- {apiGroups: [apps], resources: [replicasets, deployments, statefulsets, daemonsets], verbs: [get, list, watch]}
- {apiGroups: [argoproj.io], resources: [rollouts], verbs: [get, list, watch]}
# Handing a pod back needs this where owner references are enforced, as on OpenShift.
- {apiGroups: [apps], resources: [replicasets/finalizers], verbs: [update]}
{{- end }}

{{- $standalone := include "gracedelete.standalone" . -}}
{{- $knowsCluster := include "gracedelete.knowsCluster" . -}}
{{- range $name := compact (list "gracedelete" (empty $knowsCluster | ternary "" "gracedelete-hooks")) }}
apiVersion: v1
kind: ServiceAccount
{{ include "gracedelete.metadata" (dict "root" $ "name" $name) }}
---
{{- range $kind := list "ClusterRole" "Role" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "gracedelete.metadata" (dict "root" $ "name" $name "cluster" (eq $kind "ClusterRole")) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
---
{{- end }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gracedelete.metadata" (dict "root" $ "cluster" true) }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [gracedelete]
    verbs: [get, list, watch, patch]
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  {{- if $standalone }}
  {{- include "gracedelete.controllerRules" . | nindent 2 }}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [apps], resources: [replicasets/status], verbs: [patch]}
  - {apiGroups: [apps], resources: [deployments/finalizers], verbs: [update]}
  # For the settings of a pod that is created before the watch has reported its namespace.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gracedelete.metadata" (dict "root" $) }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [gracedelete], verbs: [get, list, watch, create, patch]}
  {{- with include "gracedelete.certificateSource" . }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ toJson . }}], verbs: [get, list, watch]}
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gracedelete], verbs: [get, list, watch, create, update]}
  {{- if $standalone }}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gracedelete], verbs: [get, patch]}
  {{- end }}
  {{- if not (or $knowsCluster (include "gracedelete.openShift" .)) }}
  # These manifests may be bound for OpenShift, where a fixed user ID needs this. Elsewhere it grants nothing.
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
  {{- end }}
{{- if $knowsCluster }}
---
# For `doctor` and `release-all`, which run only as Helm hooks.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "gracedelete.metadata" (dict "root" $ "name" "gracedelete-hooks" "cluster" true) }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    resourceNames: [gracedelete]
    verbs: [get, delete]
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- if $standalone }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [gracedelete]
    verbs: [list, watch]
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  {{- include "gracedelete.controllerRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "gracedelete.metadata" (dict "root" $ "name" "gracedelete-hooks") }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [gracedelete], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gracedelete], verbs: [get]}
  - apiGroups: [""]
    resources: [pods/eviction]
    resourceNames: [gracedelete-probe-mutate, gracedelete-probe-validate]
    verbs: [create]
{{- end }}
