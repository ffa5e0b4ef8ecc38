{{- if include "gracedelete.on" .Values.flowSchema -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
{{ include "gracedelete.metadata" (dict "root" $ "cluster" true) }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    # Borrowed seats come back only every ten seconds, which is longer than a review may take.
    lendablePercent: 0
    limitResponse:
      type: Queue
      queuing: {queues: 16, handSize: 4, queueLengthLimit: 100}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "gracedelete.metadata" (dict "root" $ "cluster" true) }}
spec:
  priorityLevelConfiguration: {name: gracedelete}
  matchingPrecedence: 850
  # A storm in one namespace then queues apart from the Lease and from other namespaces.
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gracedelete, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
{{- end }}
