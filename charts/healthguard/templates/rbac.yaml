{{- range $component := list "controller" "agent" }}
{{- $values := get $.Values $component }}
{{- if and $values.serviceAccount.create (or (eq $component "controller") $values.enabled) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "healthguard.account" (list $ $component) }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "healthguard.labels" (list $ $component) | nindent 4 }}
  {{- with $values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $name := include "healthguard.clusterName" . }}
{{- $labels := include "healthguard.labels" (list . "controller") }}
{{- $account := dict "kind" "ServiceAccount" "name" (include "healthguard.account" (list . "controller")) "namespace" .Release.Namespace }}
{{- $writes := eq .Values.config.mode "enforce" }}
{{- $needs := include "healthguard.needs" . | fromJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  {{- if .Values.rbac.dra }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- end }}
  {{- if .Values.agent.enabled }}
  # Asks whose an agent's token is. It stores nothing.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  {{- end }}
  {{- if $writes }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- if $needs.evict }}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
  {{- if .Values.rbac.dra }}
  # Device taints must still be lifted after their rule has left the policy.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, delete]}
  {{- if $needs.deviceTaints }}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create]}
  - {nonResourceURLs: [/metrics], verbs: [get]}
  {{- end }}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $name }}}
subjects: [{{ toJson $account }}]
{{- if $writes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: default   # Events about nodes live here
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  namespace: default
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: [{{ toJson $account }}]
{{- end }}
{{- end }}
