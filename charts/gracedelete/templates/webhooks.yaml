{{- $standalone := include "gracedelete.standalone" . }}
{{- /* AKS would rewrite each namespaceSelector, and the next server-side apply would conflict with it. */}}
{{- $annotations := dict "admissions.enforcer/disabled" "true" }}
{{- $yes := list "true" "True" "TRUE" "yes" "Yes" "YES" "on" "On" "ON" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "gracedelete.metadata" (dict "root" $ "cluster" true "annotations" $annotations) }}
webhooks:
  - name: delete.gracedelete.io
    {{- include "gracedelete.webhook" . | nindent 4 }}
    sideEffects: NoneOnDryRun
    # A person's delete is held open for up to 25 s.
    timeoutSeconds: {{ empty $standalone | ternary 10 30 }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods], scope: Namespaced}
    {{- include "gracedelete.namespaceSelector" (dict "root" $) | nindent 4 }}
    objectSelector:
      matchLabels:
        {{ empty $standalone | ternary "kusionstack.io/control" "gracedelete.io/protected" }}: "true"
    # These would be allowed anyway, and must not wait for a webhook that is down.
    matchConditions:
      - &not-ourselves
        name: not-ourselves
        expression: request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gracedelete'
      - name: not-terminating
        expression: oldObject == null || !has(oldObject.metadata.deletionTimestamp)
  {{- if $standalone }}
      {{- $controllers := list "system:kube-controller-manager" }}
      {{- range list "replicaset-controller" "replication-controller" "statefulset-controller" "daemon-set-controller" "job-controller" "namespace-controller" "node-controller" "generic-garbage-collector" "pod-garbage-collector" }}
      {{- $controllers = append $controllers (print "system:serviceaccount:kube-system:" .) }}
      {{- end }}
      # A controller is refused only for a held or a detached pod, so an ordinary rollout never comes here.
      - name: may-wait
        expression: >-
          !(request.userInfo.username in {{ toJson $controllers }})
          || (has(oldObject.metadata.annotations)
          && oldObject.metadata.annotations.exists(key, key == 'gracedelete.io/detached'
          || key.lowerAscii().startsWith('hold.gracedelete.io/')))
          || (has(oldObject.metadata.finalizers)
          && oldObject.metadata.finalizers.exists(name, name.startsWith('hold.gracedelete.io/')
          || name.startsWith('prot.podopslifecycle.kusionstack.io')))
  # An object selector would see the Eviction and not the pod, so all evictions come here.
  - name: evict.gracedelete.io
    {{- include "gracedelete.webhook" . | nindent 4 }}
    sideEffects: NoneOnDryRun
    timeoutSeconds: 10
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction], scope: Namespaced}
    {{- include "gracedelete.namespaceSelector" (dict "root" $) | nindent 4 }}
    matchConditions: [*not-ourselves]
  {{- end }}
  {{- include "gracedelete.probe" (dict "root" $ "stage" "validate") | nindent 2 }}
{{- if $standalone }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "gracedelete.metadata" (dict "root" $ "cluster" true "annotations" $annotations) }}
webhooks:
  {{- range $name, $operator := dict "namespace" "In" "pod" "NotIn" }}
  - name: {{ $name }}.gracedelete.io
    {{- include "gracedelete.webhook" $ | nindent 4 }}
    sideEffects: None
    timeoutSeconds: 5
    # A later webhook may add a container, which needs the delay too, or empty a hook, which must be undone.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    {{- $enabled := dict "key" "gracedelete.io/enabled" "operator" $operator "values" $yes }}
    {{- include "gracedelete.namespaceSelector" (dict "root" $ "and" (list $enabled)) | nindent 4 }}
    {{- if eq $name "pod" }}
    # A copy of a pod from before 0.3.0 may have the readiness gate without the labels. It must lose the gate to turn Ready.
    matchConditions:
      - name: opted-in-or-gated
        expression: >-
          (has(object.metadata.labels) && 'gracedelete.io/enabled' in object.metadata.labels
          && object.metadata.labels['gracedelete.io/enabled'] in {{ toJson $yes }})
          || (has(object.spec.readinessGates)
          && object.spec.readinessGates.exists(gate, gate.conditionType == 'gracedelete.io/serving'))
    {{- end }}
  {{- end }}
  {{- include "gracedelete.probe" (dict "root" $ "stage" "mutate") | nindent 2 }}
{{- end }}
