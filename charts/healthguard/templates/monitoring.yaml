{{- $name := include "healthguard.name" . -}}
{{- $labels := include "healthguard.labels" (list . "controller") | fromYaml -}}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) $labels .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # The alert rules expect the job to be called healthguard.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "healthguard.selector" (list . "replicas") | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ include "healthguard.scheme" . }}
      {{- if .Values.tls.existingSecret }}
      tlsConfig:
        serverName: {{ $name }}.{{ .Release.Namespace }}.svc
        {{- with .Values.tls.caKey }}
        ca:
          secret: {name: {{ quote $.Values.tls.existingSecret }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) $labels .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (dict) $labels .Values.dashboard.labels | toYaml | nindent 4 }}
data: {{- dict "healthguard.json" (.Files.Get "files/grafana-dashboard.json") | toYaml | nindent 2 }}
{{- end }}
