{{- $name := include "healthguard.name" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" (list . "controller") | nindent 4 }}
data: {{- dict "healthguard.yaml" (include "healthguard.config" . | printf "%s\n") | toYaml | nindent 2 }}
---
{{- $files := dict }}
{{- range $key, $policy := .Values.policies }}
  {{- $file := ternary $key (print $key ".yaml") (regexMatch "\\.ya?ml$" $key) }}
  {{- if hasKey $files $file }}
    {{- fail (printf "policies: two entries make the file %s; rename one" $file) }}
  {{- end }}
  {{- if kindIs "string" $policy }}
    {{- $_ := set $files $file $policy }}
  {{- else }}
    {{- $_ := set $files $file (merge (deepCopy $policy) (dict "version" 1) | toYaml | printf "%s\n") }}
  {{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-policies
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" (list . "controller") | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
{{- if .Values.agent.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-agent
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" (list . "agent") | nindent 4 }}
data: {{- dict "agent.yaml" (include "healthguard.agentConfig" . | printf "%s\n") | toYaml | nindent 2 }}
{{- end }}
